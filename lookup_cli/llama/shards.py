"""A model that is split into several GGUF files."""

import re
from pathlib import Path

_SHARD = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")


def shards(name: str) -> list[str]:
    if not (match := _SHARD.search(name)):
        return [name]
    stem, total = name[: match.start()], match[2]
    return [f"{stem}-{number:05}-of-{total}.gguf" for number in range(1, max(int(total), 1) + 1)]


def shards_of(path: Path) -> list[Path]:
    return [path.with_name(name) for name in shards(path.name)]


def weights_size(path: Path) -> int:
    return sum(shard.stat().st_size for shard in shards_of(path))
