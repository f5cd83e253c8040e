"""Metrics and the choice of thresholds."""
