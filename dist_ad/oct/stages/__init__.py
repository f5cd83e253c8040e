"""The stages of the OCT jobs. dist_ad.oct.job says how they depend on one another."""
