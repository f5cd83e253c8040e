"""Unsupervised anomaly detection in medical scans."""

import os

__version__ = "0.5.0"

# By default PyTorch's threads spin for milliseconds on one that another program has displaced, which makes a busy
# machine over ten times slower. OpenMP reads this once, when torch is imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
