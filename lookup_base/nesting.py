"""How deep parsed JSON or YAML goes."""


def nesting(value: object) -> int:
    """Count the levels, without recursion: 1 gives 0, and {"a": [1]} gives 2."""
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [c for item in level for c in (item.values() if isinstance(item, dict) else item)]
    return depth
