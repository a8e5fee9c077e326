"""Training a classifier's head on an embedder's vectors."""
