"""Synthetic lesions and scanners, for training."""
