"""Command lines as llama.cpp reads them, with its flags and its variables."""
