"""What an API needs of the server or the batch that runs its requests, and a request's limits."""

import json
import threading
from dataclasses import dataclass, field
from typing import Any

from lookup_cli.engine.loaded_model import LoadedModel
from lookup_cli.engine.request import Request

MAX_MESSAGES = 16384
MAX_CHOICES = 16  # `n`, times the number of prompts.
MAX_STOPS, MAX_STOP_CHARACTERS = 64, 256
MAX_LOGPROBS = 20
MAX_TEXTS, MAX_NUMBERS = 16384, 1 << 25  # To embed or rerank, and in all of their vectors.
MAX_LISTED = 32  # Names in `ignored_fields`.
MAX_STORED_BYTES = 16 << 20  # Of one key's output items.


_ENTRY_BYTES = 256  # For the key, and the table's own share.


class ItemStore:
    """The latest output items of Responses, which a later request may name by their ids."""

    def __init__(self) -> None:
        self._items: dict[tuple[int, str], str] = {}  # The least recently used is first.
        self._size, self._lock = 0, threading.Lock()

    def put(self, salt: str | None, item: dict[str, Any]) -> None:
        with self._lock:
            self._items[hash(salt), item["id"]] = text = json.dumps(item)
            self._size += len(text) + _ENTRY_BYTES
            while self._size > MAX_STORED_BYTES:
                self._size -= len(self._items.pop(next(iter(self._items)))) + _ENTRY_BYTES

    def get(self, salt: str | None, item_id: str) -> str | None:
        """Return the item as JSON."""
        with self._lock:
            if (text := self._items.pop(key := (hash(salt), item_id), None)) is None:
                return None
            self._items[key] = text
        return text


@dataclass(frozen=True)
class Host:
    """A server has one for each API key."""

    model: LoadedModel
    defaults: Request
    name: str  # The model's, in responses.
    why_inexact: str | None = None  # What any of its answers may be subject to.
    reasoning_format: str = "auto"  # For chat completions that give none.
    can_unload: bool = False  # Whether a router stands before it, and acts on `keep_alive`.
    items: ItemStore = field(default_factory=ItemStore)
