"""How anything is timed: processes, interleaved rounds, ratios and tables."""
