"""Draft heads as llama.cpp runs them."""
