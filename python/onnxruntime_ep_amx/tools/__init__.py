"""What works on a model rather than with it: optimize, verify, inspect and tune."""
