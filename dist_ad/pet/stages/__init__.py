"""The stages of the PET/CT job. dist_ad.pet.job says how they depend on one another."""
