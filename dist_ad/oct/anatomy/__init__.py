"""Finding the retina in a B-scan."""
