"""The runners of draft heads. `drafting/head_kinds.py` says which kind has which."""
