"""Tables, plots, progress and JSON."""
