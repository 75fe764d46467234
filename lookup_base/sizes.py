"""Sizes in bytes, as a user writes them."""

import re

from lookup_base.errors import UsageError

MIN_SIZE = 1 << 20


def parse_size(flag: str, given: str | int) -> int:
    """Read "512M", "1.5G", "2GiB" or a number of bytes."""
    size = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([kmgt]?)(?:i?b)?", str(given).strip().lower())
    if not size:
        raise UsageError(f"{flag}: {given!r} is not a size such as 512M or 2G")
    in_bytes = int(float(size[1]) * 1024 ** " kmgt".index(size[2] or " "))
    if in_bytes < MIN_SIZE:
        raise UsageError(f"{flag}: {given} is below the minimum of 1M")
    return in_bytes
