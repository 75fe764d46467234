"""`auto`: evidence from every source, weighed by a small network, drafted as far as it pays.

One position goes through evidence.py, features.py and network.py. planner.py grows a draft
from such positions, and learning.py trains on each real token. docs/drafters.md explains it.
"""
