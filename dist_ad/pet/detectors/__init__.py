"""One folder for each PET detector."""
