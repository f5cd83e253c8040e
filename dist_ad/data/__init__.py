"""Stores, splits and the order of samples."""
