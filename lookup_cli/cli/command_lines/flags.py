"""A command's flags, and a line of words read by them as llama.cpp would read it."""

import difflib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from cache_formats.support.errors import UsageError
from lookup_cli.cli.command_lines.foreign_flags import LOAD_FLAGS, LOAD_MODES, SHORTHANDS, Foreign
from lookup_cli.cli.command_lines.variables import SWITCH_WORDS

# Alone, these mean "on".
_SWITCHES = (
    "-fa",
    "--flash-attn",
    "-co",
    "--color",
    "--reasoning",
    "-rea",
    "-fit",
    "--fit",
    "--log-colors",
)
_TAKE_MANY = ("-f", "--file", "-bf", "--binary-file", "--reference")
MODEL_SETTINGS = frozenset({"model", "hf_repo", "hf_file", ""})
# Settings that clash, so that a flag for one overrules a variable or a preset for another.
_RIVALS = (
    MODEL_SETTINGS,
    {"draft_model", "draft_repo"},
    {"rope_scale", "rope_freq_scale"},
    {"chat_template", "chat_template_file"},
    {"grammar", "grammar_file", "json_schema", "json_schema_file"},
)


class Words(NamedTuple):
    flag: str  # Or "" for words without one.
    values: list[str]


class Flags:
    def __init__(self, command: str, params: Iterable[Any], foreign: Mapping[str, Foreign]) -> None:
        self.command, self.foreign = command, foreign
        self.options: dict[str, Any] = {
            flag: param
            for param in params
            for flag in (*param.opts, *param.secondary_opts)
            if flag.startswith("-")
        }
        self.num_values = {flag: it.num_values for flag, it in foreign.items()}
        self.num_values |= {flag: int(not it.is_flag) for flag, it in self.options.items()}
        if "--mmap" in self.num_values:
            self.num_values |= dict.fromkeys(LOAD_FLAGS, 1)

    def setting(self, flag: str) -> str:
        return str(self.options[flag].name) if flag in self.options else flag

    def settled_by(self, flags: Iterable[str]) -> set[str]:
        """Return the settings that these flags give, or rule out."""
        given = set(map(self.setting, flags))
        return given.union(*(rivals for rivals in _RIVALS if rivals & given))

    def checked(self, line: list[Words]) -> tuple[list[Words], str]:
        """Return the line without the flags that are passed over, and a note that names those."""
        others = dict.fromkeys(it.flag for it in line if it.flag and it.flag not in self.options)
        if refusals := self._refusals(others):
            raise UsageError(refusals)
        remarks = dict.fromkeys(filter(None, (self.foreign[it].remark for it in others)))
        said = " ".join([f"{', '.join(others)}: no effect on `lookup {self.command}`.", *remarks])
        return [it for it in line if it.flag not in others], said if others else ""

    def spelled(self, line: Iterable[Words]) -> list[str]:
        words = []
        for flag, values in line:
            if flag and self.options[flag].metavar == "N":  # llama.cpp takes 40.0.
                values = [re.sub(r"(?<=\d)\.0*$", "", value) for value in values]
            words += [flag, *values] if flag else values
        return words

    def _refusals(self, flags: Iterable[str]) -> str:
        by_cause = defaultdict(list)
        for flag in flags:
            if flag not in self.foreign:
                by_cause[f"no such option; {_hint_for(flag, self.options)}"].append(flag)
            elif self.foreign[flag].is_refused:
                by_cause[self.foreign[flag].remark].append(flag)
        return " | ".join(f"{', '.join(flags)}: {cause}" for cause, flags in by_cause.items())


def grouped(args: list[str], num_values: Mapping[str, int]) -> Iterator[Words]:
    """Yield each flag with its values. An unknown flag takes the words up to the next flag."""
    waiting, flag = args[::-1], ""
    while waiting:
        word = waiting.pop()
        if word == "--":
            yield Words("", [word, *waiting[::-1]])
            return
        if not _is_flag(word):
            # A shell spells `-f src/*.py` out as many names.
            yield Words(flag if flag in _TAKE_MANY and os.path.lexists(word) else "", [word])
            continue
        flag, equals, value = word.partition("=")
        flag = flag.replace("_", "-")
        if flag in SHORTHANDS:
            waiting += SHORTHANDS[flag].split()[::-1]
            continue
        if flag not in num_values:
            while waiting and not _is_flag(waiting[-1]):
                waiting.pop()
            yield Words(flag, [])
            continue
        if equals and not num_values[flag]:
            raise UsageError(f"{flag}: takes no value")
        waiting += [value] if equals else []
        if flag in _SWITCHES:
            value = waiting.pop() if waiting and not _is_flag(waiting[-1]) else "on"
            yield Words(flag, [SWITCH_WORDS.get(value.lower(), value)])
        elif len(waiting) < num_values[flag]:
            raise UsageError(f"{flag}: needs a value")
        elif flag in LOAD_FLAGS:
            if (mode := waiting.pop()) not in LOAD_MODES:
                raise UsageError(f"{flag}: {mode!r:.60} is not one of {', '.join(LOAD_MODES)}")
            waiting += LOAD_MODES[mode].split()
        else:
            yield Words(flag, [waiting.pop() for _ in range(num_values[flag])])


def _is_flag(word: str) -> bool:
    return word.startswith("-") and not re.fullmatch(r"-[\d.]*", word)


def _hint_for(flag: str, options: Iterable[str]) -> str:
    """Suggest only another spelling of the same words. --no-mmap is no hint for --no-mmproj."""

    def is_misspelt(option: str) -> bool:
        ours, given = option.strip("-").split("-"), flag.lower().strip("-").split("-")
        if "".join(ours) == "".join(given):
            return True
        likeness = (
            difflib.SequenceMatcher(None, *pair).ratio() for pair in zip(ours, given, strict=False)
        )
        return len(ours) == len(given) and min(likeness) >= 0.75

    close = difflib.get_close_matches(flag, [it for it in options if is_misspelt(it)], 1, 0.7)
    return f"did you mean {close[0]}?" if close and len(flag) > 4 else "see --help"
