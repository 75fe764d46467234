"""KV state by prefix, in memory and on disk. `engine/kv_store.py` fills it and restores from it."""
