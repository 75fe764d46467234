"""Drafters and their kernels. Nothing here reads files or knows the engine."""
