"""ggml's structures, and the hook by which its threads run our code."""
