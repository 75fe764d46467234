"""The runners of draft heads. `llama/heads/kinds.py` says which kind has which."""
