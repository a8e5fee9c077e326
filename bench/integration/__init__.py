"""Unmodified programs and models, with and without us."""
