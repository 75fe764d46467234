"""Logs: their file formats, and the shapes of their records."""
