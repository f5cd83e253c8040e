"""Timings of the code that jobs run, beside its peers."""
