"""What a file says of its draft head, and what llama.cpp can do for it. No weights are read."""
