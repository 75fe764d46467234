"""Preset files in llama-server's form: a section of flags for each model, and [*] for all."""

import configparser
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import platformdirs

from cache_formats.support.errors import InputError, UsageError
from lookup_cli.cli.command_lines.flags import Flags, Words, grouped
from lookup_cli.cli.command_lines.foreign_flags import SHORTHANDS
from lookup_cli.cli.command_lines.variables import PREFIX, SWITCH_WORDS, flag_for
from lookup_cli.corpus.settings import Input
from lookup_cli.models.names import loosely

COMMON = "*"
MAX_PRESET_BYTES = 1 << 20
# The last asks to hide a cached model that a preset also names, and such a one is never listed.
_NO_FLAGS = ("version", "load-on-startup", "stop-timeout", "dedup-cache-models")
_TRUTH = SWITCH_WORDS | {"": "on", "yes": "on", "no": "off"}


class Entry(NamedTuple):
    flag: str
    words: list[Words]  # None at all for a switch that is off, and has no flag for that.


class Section(NamedTuple):
    path: Path
    name: str
    values: Mapping[str, str]

    def __str__(self) -> str:
        return f"{self.path}: [{self.name}]"

    def is_on(self, key: str) -> bool:
        if (word := _TRUTH.get(self.values[key].lower())) not in ("on", "off"):
            raise UsageError(f"{self}: {key}: {self.values[key]!r:.60} is neither true nor false")
        return word == "on"

    def entries(self, flags: Flags, others: Mapping[str, int]) -> Iterator[Entry]:
        """`others` has the number of values of each further flag that a preset may hold."""
        num_values = {**others, **flags.num_values, **dict.fromkeys(SHORTHANDS, 0)}
        for key, value in self.values.items():
            if key in _NO_FLAGS:
                continue
            flag = _flag_for(key, num_values)
            if flag not in num_values:
                yield Entry(flag, [Words(flag, [])])
                continue
            if count := num_values[flag]:
                words = [flag, *(value.split() if count > 1 else [value] * bool(value))]
            else:
                words = [flag] if self.is_on(key) else _opposite(flag, flags)
            try:
                yield Entry(flag, list(grouped(words, num_values)))
            except UsageError as error:
                raise UsageError(f"{self}: {error}") from None


class Presets(NamedTuple):
    """The sections of one file, by their names in lower case."""

    sections: Mapping[str, Section]

    @classmethod
    def read(cls, path: Path) -> "Presets":
        from lookup_cli.corpus.text import read_small_text

        lines = read_small_text(Input(path), MAX_PRESET_BYTES).decode().split("\n")
        parser = configparser.ConfigParser(
            delimiters=("=",),
            inline_comment_prefixes=(";", "#"),
            strict=False,
            interpolation=None,
            default_section="\0",
        )
        parser.optionxform = _spelled  # type: ignore[assignment, method-assign]
        try:
            # Keys before any section hold for all, and an indented line continues no value.
            parser.read_file([f"[{COMMON}]", *map(str.strip, lines)])
        except configparser.ParsingError as error:
            cause = "is neither [a section], nor key = value, nor a comment after ;"
            raise InputError(f"{path}: line {error.errors[0][0] - 1} {cause}") from None
        sections: dict[str, Section] = {}
        for name in parser.sections():
            values = {key: _value(text) for key, text in parser.items(name)}
            same = sections.get(name.strip().lower(), Section(path, name.strip(), {}))
            sections[name.strip().lower()] = same._replace(values={**same.values, **values})
        return cls(sections)

    @classmethod
    def of_the_user(cls) -> "Presets":
        if (named := os.environ.get("LOOKUP_PRESETS")) is not None:
            return cls.read(Path(named)) if named else cls({})
        path = platformdirs.user_config_path("lookup") / "presets.ini"
        return cls.read(path) if os.path.lexists(path) else cls({})

    @property
    def models(self) -> list[Section]:
        return [section for name, section in self.sections.items() if name != COMMON]

    def applying_to(self, *names: str) -> list[Section]:
        """Return the sections for a model with these names, the one that wins first."""
        keys = dict.fromkeys(it for name in names for it in (name.lower(), loosely(name)))
        return [self.sections[key] for key in (*keys, COMMON) if key in self.sections]


def _spelled(key: str) -> str:
    if key.upper().startswith(PREFIX):
        return key.upper()
    return key.lstrip("-").replace("_", "-").lower()


def _value(text: str) -> str:
    """No shell reads a preset, so it drops quotes and expands ~ as one would."""
    quoted = re.fullmatch(r"""(['"])((?:(?!\1).)*)\1""", text)
    text = quoted[2] if quoted else text
    return os.path.expanduser(text) if text.startswith("~/") else text


def _flag_for(key: str, num_values: Mapping[str, int]) -> str:
    if key.startswith(PREFIX):
        return flag_for(key)
    return f"-{key}" if f"-{key}" in num_values else f"--{key}"


def _opposite(flag: str, flags: Flags) -> list[str]:
    if not (option := flags.options.get(flag)):
        return []
    return list((option.secondary_opts if flag in option.opts else option.opts)[:1])
