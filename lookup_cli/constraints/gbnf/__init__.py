"""llama.cpp's GBNF, on an automaton of our own."""
