"""One request or document of a log, as named fields."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from cache_formats.support.errors import InputError
from cache_formats.tables import Tokens
from lookup_cli.chat.messages import parsed
from lookup_cli.corpus.token_files import checked_ids

Content = bytes | Tokens


@dataclass(frozen=True)
class Record:
    fields: dict[str, Any]
    where: str

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.where}: {cause}")

    def lacks(self, *names: str) -> InputError:
        wanted = " or ".join(map(repr, names))
        has = ", ".join(map(repr, itertools.islice(self.fields, 12))) or "nothing"
        return self.error(f"has no {wanted} (it has {has[:200]}); {self.hint()}")

    def hint(self, inside: str = "") -> str:
        """Advise --field, with the path of the longest text in the record, or in one field."""
        longest, waiting = (0, ""), [(inside, self.get(inside) if inside else self.fields)]
        while waiting:
            path, value = waiting.pop()
            if isinstance(value, str):
                longest = max(longest, (len(value), path))
            elif isinstance(value, dict | list):
                members = value.items() if isinstance(value, dict) else enumerate(value[:1])
                waiting += [(f"{path}.{key}".lstrip("."), inner) for key, inner in members]
        return "name the field with --field" + f", perhaps as {longest[1][:100]}" * bool(longest[1])

    def first_of(self, *names: str) -> str | None:
        return next((name for name in names if self.get(name) is not None), None)

    def get(self, name: str, default: Any = None) -> Any:
        """Look a field up, in any letter case. Dots reach inside: "choices.0.text"."""
        if name in self.fields:
            return self.fields[name]
        if name.lower() in self._lowered:
            return self._lowered[name.lower()]
        first, *steps = name.split(".")
        value = self.get(first, default) if steps else default
        for step in steps:
            value = parsed(value)
            if isinstance(value, list):
                value = {str(index): item for index, item in enumerate(value)}
            value = value.get(step, default) if isinstance(value, dict) else default
        return value

    def content(self, name: str, value: Any, vocabulary_size: int | None) -> Content:
        if isinstance(value, str):
            return self.utf8(value)
        if isinstance(value, list) and all(type(item) is int for item in value):
            return checked_ids(np.array(value, object), vocabulary_size, f"{self.where}: {name!r}")
        raise self.error(f"{name!r} is neither text nor a list of token ids; {self.hint(name)}")

    def utf8(self, text: str) -> bytes:
        try:
            return text.encode()
        except UnicodeEncodeError as error:
            half = ascii(text[error.start])
            raise self.error(f"is not valid Unicode: {half} is half of a character") from None

    @cached_property
    def _lowered(self) -> dict[str, Any]:
        return {name.lower(): value for name, value in self.fields.items()}
