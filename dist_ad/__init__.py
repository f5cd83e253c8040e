"""Unsupervised anomaly detection in medical scans."""

__version__ = "0.4.0"
