"""N-gram counts as arrays, and those arrays on disk.

Internal to lookup: programs use `lookup_cli.api`.
"""
