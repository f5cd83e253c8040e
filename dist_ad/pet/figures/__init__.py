"""Pictures of scans and of their results."""
