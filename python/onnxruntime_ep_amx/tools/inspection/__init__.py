"""`ort-amx inspect`: where a model's nodes run, and what bounds their speed."""
