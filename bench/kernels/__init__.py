"""Single kernels, and where a model's time goes."""
