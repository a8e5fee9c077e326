"""Each module here defines one task's `Comparison`, and is found by the task's name."""
