"""The drafters with fixed rules: llama.cpp's, vLLM's, and lookahead."""
