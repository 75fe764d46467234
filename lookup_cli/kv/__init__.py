"""The KV cache, and the store behind it. Other packages come in through `manager.py`."""
