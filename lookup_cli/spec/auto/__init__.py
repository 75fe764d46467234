"""`auto`: a small network scores candidates from every source, and drafts as many as pay off.

One position goes through evidence.py, features.py and network.py. planner.py grows a draft from
such positions, and trains the network on each real token. docs/drafters.md explains the method.
"""
