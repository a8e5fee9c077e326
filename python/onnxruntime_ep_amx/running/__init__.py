"""From token ids to scores: the native library, sessions and batches."""
