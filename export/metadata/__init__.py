"""The files beside a model's weights, read for `export` and `optimize` alike.

A setting that changes the result is applied, or refused by name. What no file declares is a guess,
and is announced as one.
"""
