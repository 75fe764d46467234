"""What any part may need: errors, safe writes, folders, signals, the JIT cache, nesting limits.

Internal to lookup: programs use `lookup_cli.api`.
"""
