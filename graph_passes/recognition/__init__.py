"""The first stage: norms, GEMMs, activations and attention become operators of the domain PADDED.

What is not recognised stays as it is.
"""
