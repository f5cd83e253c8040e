"""One folder for each OCT detector."""
