"""The GPUs, and which of a model's tensors go where."""
