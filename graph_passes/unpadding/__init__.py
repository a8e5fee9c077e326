"""The second stage: all that works token by token runs on the attended tokens alone."""
