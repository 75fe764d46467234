"""Other engines' settings, read into one Speculation, and checked against what can run."""
