"""One loop for every model, with its engine, checkpoints and shared losses."""
