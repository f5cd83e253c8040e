"""Ranks, collectives and the agreed stop flag."""
