"""Typed, layered settings. Nothing here imports torch."""
