"""Unsupervised anomaly detection in medical scans."""

__version__ = "0.1.0"
