"""The numerical core: FAVOR+, the scores and dropout decoding."""
