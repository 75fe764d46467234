"""Entries in memory: checkpoints, and texts for which the KV cache has no slot."""

from lookup_cli.prompt_cache.entries import Entry
from lookup_cli.prompt_cache.eviction import Held, victims


class MemoryCache:
    """Only the step thread adds and evicts. Any thread may look an entry up."""

    def __init__(self, limit: int) -> None:
        self.limit, self.size = limit, 0
        self._entries: dict[bytes, Entry] = {}
        self._stamps: dict[bytes, int] = {}

    def get(self, key: bytes) -> Entry | None:
        return self._entries.get(key)

    def touch(self, key: bytes, stamp: int) -> bool:
        """Mark an entry as used, and return whether it is there."""
        if key in self._entries:
            self._stamps[key] = stamp
        return key in self._entries

    def put(self, key: bytes, entry: Entry, stamp: int) -> bool:
        """Return whether there was room."""
        if self.touch(key, stamp):
            return True
        if self.size + entry.size > self.limit:
            held = (Held(self._stamps[key], it.size, key) for key, it in self._entries.items())
            for victim in victims(held, self.limit, entry.size, stamp):
                del self._entries[victim.name], self._stamps[victim.name]
                self.size -= victim.size
        if self.size + entry.size > self.limit:
            return False
        self._entries[key], self._stamps[key] = entry, stamp
        self.size += entry.size
        return True

    def clear(self) -> None:
        self._entries, self._stamps, self.size = {}, {}, 0
