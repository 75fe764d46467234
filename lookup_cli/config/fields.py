"""Reading one block of another engine's settings, field by field."""

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from lookup_base.errors import InputError, UsageError
from lookup_cli.drafting.settings import check_setting


@dataclass
class Config:
    where: str
    dialect: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


class Fields:
    """A block's fields. Reading a field removes it from `left`, and the rest get a warning."""

    def __init__(self, values: dict[str, Any], config: Config) -> None:
        self.left = {name: value for name, value in values.items() if value is not None}
        self.config = config

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.config.where}: {cause}")

    def text(self, name: str) -> str | None:
        value = self.left.pop(name, None)
        if value is not None and not (
            isinstance(value, str) and value.strip() and "\0" not in value
        ):
            raise self.error(f"{name}: {short(value)} is not a name")
        return value and value.strip()

    def number(self, name: str, setting: str, *, required: bool = True) -> None:
        """Store the field `name`, a whole number written as 5, 5.0 or "5", as our `setting`."""
        value = self.left.pop(name, None)
        if value is None:
            if required:
                raise self.error(f"{name} is missing")
            return
        if type(value) in (str, float) and re.fullmatch(r"\s*\d{1,9}(\.0*)?\s*", str(value)):
            value = int(float(value))
        try:
            check_setting(setting, value if type(value) is int else short(value).strip("'"), name)
        except UsageError as error:
            raise self.error(str(error)) from None
        self.config.settings[setting] = value


def suggestion(word: str, choices: Iterable[str]) -> str:
    by_letters = {re.sub("[-_]", "", choice.lower()): choice for choice in choices}
    close = difflib.get_close_matches(re.sub("[-_]", "", word[:100].lower()), by_letters, 1, 0.75)
    return f"; did you mean {by_letters[close[0]]}?" if close else ""


def short(value: object) -> str:
    return f"a {type(value).__name__}" if isinstance(value, dict | list | set) else repr(value)[:60]
