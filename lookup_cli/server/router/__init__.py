"""Many models on one port, each in a process of its own. Nothing here imports the engine."""
