"""What the cache formats, and all above them, stand on: errors, safe writes and numba."""
