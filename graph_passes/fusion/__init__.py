"""The third stage: neighbouring operators are joined. Leaving a pass out costs only speed."""
