"""Generating text: an engine that steps many replies at once, and the parts of one reply."""
