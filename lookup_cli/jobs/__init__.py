"""Whole jobs, made of the parts below: what the commands and the Python API both call."""
