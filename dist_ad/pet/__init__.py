"""All that is particular to PET/CT."""
