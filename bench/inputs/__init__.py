"""The models and the calls that are timed."""
