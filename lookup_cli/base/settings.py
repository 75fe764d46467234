"""A setting is declared once, as a field with `setting(...)` for its default.

Its flag and help, its checks, its field in the HTTP APIs and its name in `/set` all follow from
that. This module is light enough for `--help` to import.
"""

import dataclasses
import functools
import os
from numbers import Real
from types import NoneType, SimpleNamespace, UnionType
from typing import Any, NamedTuple, get_args, get_origin

from cache_formats.support.errors import FieldError


class Setting(NamedTuple):
    flags: str  # As "-c --ctx-size". Errors name the first. A switch can be "--on/--off".
    help: str = ""
    metavar: str = ""  # By default it follows from the type, or from the choices.
    bounds: tuple[float, float] | None = None
    choices: tuple[str, ...] = ()
    usual: Any = None  # What None stands for.
    panel: str = ""  # Its section in the help, if not the PANEL of its class.
    api_names: tuple[str, ...] = ()  # Further names in a request's body.
    gguf_key: str = ""  # Under "general.sampling", where a model may recommend a value.
    kind: Any = None  # The declared type, without None.

    @property
    def flag(self) -> str:
        return self.flags.split()[0].partition("/")[0]

    @property
    def spellings(self) -> list[str]:
        return self.flags.replace("/", " ").split(" ")

    def checked(self, name: str, value: Any) -> Any:
        """The Python API lets any value in, and llama.cpp would fail on it much later."""
        if self.bounds and get_origin(self.kind) is tuple:
            if not (isinstance(value, tuple) and len(value) == 4):
                cause = "needs four numbers, for keys of 1, 2, 3 and 4 tokens"
                raise FieldError(name, cause, self.flag)
            return tuple(self._replace(kind=int).checked(name, each) for each in value)
        if self.kind == tuple[str, ...]:
            return self._texts(name, value)
        if self.kind is int:
            value = whole_number(name, value)
        elif self.kind is float and not _is_number(value):
            raise FieldError(name, f"{value!r:.60} is not a number")
        elif self.kind is bool and value not in (True, False):
            raise FieldError(name, f"{value!r:.60} is not true or false")
        if self.bounds:
            check_range(self.flag, value, *self.bounds, field=name)
        if self.choices and value not in self.choices:
            cause = f"{value!r:.60} is not one of {', '.join(self.choices)}"
            raise FieldError(name, cause, self.flag)
        return value

    def _texts(self, name: str, value: Any) -> tuple[str, ...]:
        """One text or path counts as a list of it."""
        items = value if isinstance(value, list | tuple) else [value]
        if not all(isinstance(item, str | os.PathLike) for item in items):
            raise FieldError(name, f"{value!r:.60} is not a list of texts", self.flag)
        return tuple(map(str, items))


def setting(flags: str, help: str = "", default: object = None, **more: Any) -> Any:
    return dataclasses.field(default=default, metadata={"setting": Setting(flags, help, **more)})


def declared(field: "dataclasses.Field[Any]", annotation: Any) -> Setting:
    members = get_args(annotation) if isinstance(annotation, UnionType) else [annotation]
    kind, *others = (member for member in members if member is not NoneType)
    return field.metadata["setting"]._replace(kind=str if others else kind)


class Settings:
    """The base of a frozen dataclass with declared settings. It checks them when it is made."""

    PANEL = ""

    @classmethod
    @functools.cache
    def settings(cls: Any) -> dict[str, Setting]:
        fields = (field for field in dataclasses.fields(cls) if field.metadata)
        return {field.name: declared(field, field.type) for field in fields}

    def __post_init__(self) -> None:
        for name, entry in self.settings().items():
            if (value := getattr(self, name)) is not None or getattr(type(self), name) is not None:
                object.__setattr__(self, name, entry.checked(name, value))

    @property
    def given(self) -> dict[str, Any]:
        """The settings that are not None."""
        return {n: value for n in self.settings() if (value := getattr(self, n)) is not None}

    @property
    def values(self) -> SimpleNamespace:
        """A value for every setting."""
        usual = {name: entry.usual for name, entry in self.settings().items()}
        return SimpleNamespace(**usual | self.given)

    def changed_flags(self, group: type["Settings"]) -> list[str]:
        """Return the flags of this class, or of a base, whose values are not the defaults."""
        entries = group.settings().items()
        return [it.flag for name, it in entries if getattr(self, name) != getattr(type(self), name)]


def whole_number(name: str, value: Any) -> int:
    if not _is_number(value) or value % 1:
        raise FieldError(name, f"{value!r:.60} is not a whole number")
    return int(value)


def check_range(flag: str, value: float, low: float, high: float, *, field: str = "") -> None:
    if not low <= value <= high:
        raise FieldError(field or flag, f"{value} is not from {low:.10g} to {high:.10g}", flag)


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
