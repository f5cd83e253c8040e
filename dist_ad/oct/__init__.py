"""All that is particular to retinal OCT."""
