"""Turning a command line for llama.cpp into one that typer reads."""

import difflib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

from typer.core import TyperCommand

from cache_formats.support.errors import UsageError
from lookup_cli.cli.command_lines.foreign_flags import (
    COMMON,
    LOAD_FLAGS,
    LOAD_MODES,
    OF_ITS_TOOLS,
    OF_SERVERS,
    SHORTHANDS,
    Foreign,
)
from lookup_cli.cli.command_lines.variables import PREFIX, SWITCH_WORDS, words_for
from lookup_cli.cli.report.terminal import note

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
# Settings that clash, so that a flag for one overrules a variable for another.
_RIVALS = (
    {"model", "hf_repo", "hf_file", ""},
    {"draft_model", "draft_repo"},
    {"rope_scale", "rope_freq_scale"},
    {"chat_template", "chat_template_file"},
)


class _Words(NamedTuple):
    flag: str  # Or "" for words without one.
    values: list[str]


class LlamaStyleCommand(TyperCommand):
    """Matches single-dash flags as whole words. Left alone, typer reads `-mli` as `-m li`."""

    foreign: ClassVar[dict[str, Foreign]] = COMMON
    reads_variables = False

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        self._options: dict[str, Any] = {
            flag: param
            for param in self.get_params(ctx)
            for flag in (*param.opts, *param.secondary_opts)
            if flag.startswith("-")
        }
        return super().parse_args(ctx, args if ctx.resilient_parsing else self._own_line(args))

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections = defaultdict(list)
        for param in self.get_params(ctx):
            if record := param.get_help_record(ctx):
                default = "Arguments" if param.param_type_name == "argument" else "Options"
                sections[getattr(param, "rich_help_panel", None) or default].append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)

    def _own_line(self, args: list[str]) -> list[str]:
        num_values = {flag: it.num_values for flag, it in self.foreign.items()}
        num_values |= {flag: int(not it.is_flag) for flag, it in self._options.items()}
        if "--mmap" in num_values:
            num_values |= dict.fromkeys(LOAD_FLAGS, 1)
        line = list(_grouped(args, num_values))
        if self.reads_variables and not {"-h", "--help"} & {it.flag for it in line}:
            line = self._from_variables(line, num_values) + line
        others = dict.fromkeys(it.flag for it in line if it.flag and it.flag not in self._options)
        if refusals := self._refusals(others):
            raise UsageError(refusals)
        stray = [it.values[0] for it in line if not it.flag and it.values != ["--"]]
        if stray and "-f" in self._options:
            raise UsageError(f"{stray[0]}: needs a flag: -f for a file or folder, -p for text")
        if others:
            remarks = dict.fromkeys(filter(None, (self.foreign[it].remark for it in others)))
            note(" ".join([f"{', '.join(others)}: no effect on `lookup {self.name}`.", *remarks]))
        return [word for it in line if it.flag not in others for word in self._spelled(it)]

    def _spelled(self, words: _Words) -> list[str]:
        flag, values = words
        if flag and self._options[flag].metavar == "N":  # llama.cpp takes 40.0.
            values = [re.sub(r"(?<=\d)\.0*$", "", value) for value in values]
        return [flag, *values] if flag else values

    def _refusals(self, flags: Iterable[str]) -> str:
        by_cause = defaultdict(list)
        for flag in flags:
            if flag not in self.foreign:
                by_cause[f"no such option; {_hint_for(flag, self._options)}"].append(flag)
            elif self.foreign[flag].is_refused:
                by_cause[self.foreign[flag].remark].append(flag)
        return " | ".join(f"{', '.join(flags)}: {cause}" for cause, flags in by_cause.items())

    def _from_variables(self, line: list[_Words], num_values: Mapping[str, int]) -> list[_Words]:
        """Return what the LLAMA_ARG_ variables add to a line. Its own flags win."""

        def setting(flag: str) -> str:
            return str(self._options[flag].name) if flag in self._options else flag

        given = {setting(it.flag) for it in line}
        given = given.union(*(rivals for rivals in _RIVALS if rivals & given))
        used, unknown, added = list[str](), [], list[_Words]()
        for variable, value in sorted(os.environ.items()):
            if not (variable.startswith(PREFIX) and value):
                continue
            if (words := words_for(variable, value, num_values)) is None:
                unknown.append(variable)
            elif found := [
                it
                for it in _grouped(words, num_values)
                if setting(it.flag) not in given and self._takes_variable(it.flag, line)
            ]:
                used, added = [*used, variable], added + found
        remarks = [f"From the environment: {', '.join(used)}."] if used else []
        if unknown and self.name == "serve":  # To the others, a server's variables are unknown too.
            remarks.append(f"{', '.join(unknown)}: llama-server has no such variable.")
        if remarks:
            note(" ".join(remarks))
        return added

    def _takes_variable(self, flag: str, line: list[_Words]) -> bool:
        """The variables are mostly set for a server, whose --tools and -np mean other things."""
        has_batch = any(it.flag == "--batch" for it in line)
        return (
            flag in self._options and flag not in OF_SERVERS and (flag != "--parallel" or has_batch)
        )


class ModelCommand(LlamaStyleCommand):
    reads_variables = True


class StandInCommand(ModelCommand):
    """Takes a command line for llama.cpp's tool, and names the flags in it that do nothing here."""

    foreign = COMMON | OF_ITS_TOOLS


class ServerCommand(ModelCommand):
    foreign = COMMON | OF_SERVERS

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        renamed = (re.sub("^--max[-_]model[-_]len(?==|$)", "--ctx-size", word) for word in args)
        return super().parse_args(ctx, list(renamed))

    def _takes_variable(self, flag: str, line: list[_Words]) -> bool:
        return True


def _grouped(args: list[str], num_values: Mapping[str, int]) -> Iterator[_Words]:
    """Yield each flag with its values. An unknown flag takes the words up to the next flag."""
    waiting, flag = args[::-1], ""
    while waiting:
        word = waiting.pop()
        if word == "--":
            yield _Words("", [word, *waiting[::-1]])
            return
        if not _is_flag(word):
            # A shell spells `-f src/*.py` out as many names.
            yield _Words(flag if flag in _TAKE_MANY and os.path.lexists(word) else "", [word])
            continue
        flag, equals, value = word.partition("=")
        flag = flag.replace("_", "-")
        if flag in SHORTHANDS:
            waiting += SHORTHANDS[flag].split()[::-1]
            continue
        if flag not in num_values:
            while waiting and not _is_flag(waiting[-1]):
                waiting.pop()
            yield _Words(flag, [])
            continue
        if equals and not num_values[flag]:
            raise UsageError(f"{flag}: takes no value")
        waiting += [value] if equals else []
        if flag in _SWITCHES:
            value = waiting.pop() if waiting and not _is_flag(waiting[-1]) else "on"
            yield _Words(flag, [SWITCH_WORDS.get(value.lower(), value)])
        elif len(waiting) < num_values[flag]:
            raise UsageError(f"{flag}: needs a value")
        elif flag in LOAD_FLAGS:
            if (mode := waiting.pop()) not in LOAD_MODES:
                raise UsageError(f"{flag}: {mode!r:.60} is not one of {', '.join(LOAD_MODES)}")
            waiting += LOAD_MODES[mode].split()
        else:
            yield _Words(flag, [waiting.pop() for _ in range(num_values[flag])])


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
