"""The stage graph of a run, and its execution."""
