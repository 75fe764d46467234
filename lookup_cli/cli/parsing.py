"""Command lines as llama.cpp reads them, and the flags that follow from declared settings."""

import contextlib
import dataclasses
import difflib
import functools
import inspect
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from types import GenericAlias
from typing import Annotated, Any, ClassVar, get_args, get_origin

from typer import Context, Option
from typer.core import TyperCommand

from cache_formats.support.errors import UsageError
from lookup_cli.base.settings import Setting, Settings, declared
from lookup_cli.cli.report.terminal import note
from lookup_cli.llama.settings import Engine, Sampling

_METAVARS = {int: "N", float: "X", str: "TEXT", Path: "FILE", list[Path]: "FILE"}
SWITCH_WORDS = {
    **dict.fromkeys(("on", "enabled", "true", "1"), "on"),
    **dict.fromkeys(("off", "disabled", "false", "0"), "off"),
    **dict.fromkeys(("auto", "-1"), "auto"),
}
_SWITCHES = ("-fa", "--flash-attn", "-co", "--color", "--reasoning", "-rea")
_TAKE_MANY = ("-f", "--file", "-bf", "--binary-file", "--reference")
# These tune parts of llama.cpp that we have no counterpart of.
_IDLE_FLAGS = {
    **dict.fromkeys(["--no-warmup", "--no-perf", "--simple-io"], False),
    **{f"--spec-ngram-mod-n-{name}": True for name in ("min", "max", "match")},
    **{
        f"--spec-ngram-{kind}-{name}": True
        for kind in ("simple", "map-k", "map-k4v")
        for name in ("size-n", "size-m", "min-hits")
    },
}
# llama.cpp's tools share one set of flags, so a line for its `create` or `stats` can hold these.
_SHARED_FLAGS = {
    **dict.fromkeys(["--jinja", "--display-prompt", "--no-display-prompt"], False),
    **{
        flag: entry.kind is not bool
        for name, entry in (Sampling.settings() | Engine.settings()).items()
        for flag in re.split("[ /]", entry.flags)
        if not entry.panel and name not in ("exact", "kernels", "packing")
    },
    **dict.fromkeys(
        """-sys --system-prompt -n --predict --n-predict -co --color -lcd --lookup-cache-dynamic
        --spec-draft-n-max --draft --draft-max --spec-draft-n-min --draft-min --grammar
        --grammar-file -j --json-schema -jf --json-schema-file""".split(),  # noqa: SIM905
        True,
    ),
}
# llama-server's and vLLM's ways to turn on what is always on here, or off what we lack.
_SERVER_FLAGS = {
    **dict.fromkeys(
        """--jinja --metrics --no-webui --no-ui --no-slots -cb --cont-batching -kvu --kv-unified
        --swa-full --no-context-shift --cache-prompt --enable-prefix-caching
        --enable-auto-tool-choice --enable-chunked-prefill --disable-log-requests
        """.split(),  # noqa: SIM905
        False,
    ),
    **dict.fromkeys(
        ["--cache-reuse", "--threads-http", "--tool-call-parser", "--reasoning-parser"], True
    ),
}


class LlamaStyleCommand(TyperCommand):
    """Matches single-dash flags as whole words. Left alone, typer reads `-mli` as `-m li`."""

    tolerated: ClassVar[dict[str, bool]] = _IDLE_FLAGS

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        takes_value = {
            flag: not getattr(param, "is_flag", False)
            for param in self.get_params(ctx)
            for flag in (*param.opts, *param.secondary_opts)
            if flag.startswith("-")
        }
        if not ctx.resilient_parsing:
            words = list(_whole_words(args, self.tolerated | takes_value))
            idle = [flag for flag, _ in words if flag and flag not in takes_value]
            args = [part for flag, parts in words if flag not in idle for part in parts]
            stray = [parts[0] for flag, parts in words if not flag and parts != ["--"]]
            if stray and "-f" in takes_value:
                raise UsageError(f"{stray[0]}: needs a flag: -f for a file or folder, -p for text")
            if idle:
                note(f"{', '.join(idle)}: no effect on `lookup {self.name}`.")
        return super().parse_args(ctx, args)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections = defaultdict(list)
        for param in self.get_params(ctx):
            if record := param.get_help_record(ctx):
                default = "Arguments" if param.param_type_name == "argument" else "Options"
                sections[getattr(param, "rich_help_panel", None) or default].append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)


class StandInCommand(LlamaStyleCommand):
    """Takes a command line for llama.cpp's tool, and names the flags in it that do nothing here."""

    tolerated = _IDLE_FLAGS | _SHARED_FLAGS


class ServerCommand(LlamaStyleCommand):
    tolerated = _IDLE_FLAGS | _SERVER_FLAGS

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        renamed = (re.sub("^--max[-_]model[-_]len(?==|$)", "--ctx-size", word) for word in args)
        return super().parse_args(ctx, list(renamed))


def _whole_words(args: list[str], takes_value: dict[str, bool]) -> Iterator[tuple[str, list[str]]]:
    """Yield each flag with the words that it stands for, and "" with any other words."""
    waiting, flag = args[::-1], ""
    while waiting:
        word = waiting.pop()
        if word == "--":
            yield "", [word, *waiting[::-1]]
            return
        if not word.startswith("-") or word == "-":
            # A shell spells `-f src/*.py` out as many names.
            yield (
                (flag, [flag, word])
                if flag in _TAKE_MANY and os.path.lexists(word)
                else ("", [word])
            )
            continue
        flag, equals, value = word.partition("=")
        flag = flag.replace("_", "-")
        if flag not in takes_value:
            close = (
                difflib.get_close_matches(flag, takes_value, 1, 0.8)
                if flag.startswith("--")
                else []
            )
            hint = f"did you mean {close[0]}?" if close else "see --help"
            raise UsageError(f"{flag}: no such option; {hint}")
        if equals and not takes_value[flag]:
            raise UsageError(f"{flag}: takes no value")
        if equals:
            waiting.append(value)
        if flag in _SWITCHES:
            is_bare = not waiting or (waiting[-1].startswith("-") and waiting[-1] != "-1")
            value = "on" if is_bare else waiting.pop()
            yield flag, [flag, SWITCH_WORDS.get(value, value)]
        elif takes_value[flag] and not waiting:
            raise UsageError(f"{flag}: needs a value")
        else:
            yield flag, [flag, waiting.pop()] if takes_value[flag] else [flag]


class Only(frozenset[str]):
    """In `Annotated[Group, Only({...})]`, the settings or panels that a command takes."""


class Without(frozenset[str]):
    """Likewise, those that it does not take."""


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give typer a flag for each declared setting, and gather the values into their groups again.

    A parameter is a `setting`, a class of Settings, one of typer's arguments, or `modelled`.
    """
    parameters = [_keyword("context", Context)]
    settings: dict[str, Setting] = {}
    groups: dict[str, tuple[type[Settings], list[str]]] = {}
    signature = inspect.signature(command).parameters
    for name, parameter in signature.items():
        group, *choice = get_args(parameter.annotation) or [parameter.annotation]
        if isinstance(field := parameter.default, dataclasses.Field):
            settings[name] = declared(field, parameter.annotation)
            parameters.append(_flag(name, settings[name], field.default, ""))
        elif isinstance(group, type) and issubclass(group, Settings):
            chosen = dict(_chosen(group, *choice))
            settings, groups[name] = settings | chosen, (group, list(chosen))
            parameters += [_flag(n, it, getattr(group, n), group.PANEL) for n, it in chosen.items()]
        elif name != "modelled":
            parameters.append(parameter)

    @functools.wraps(command)
    def gathered(context: Any, **values: Any) -> None:
        for name, entry in settings.items():
            if values[name] is not None:
                values[name] = _converted(entry, values[name])
                values[name] = (
                    entry.checked(name, values[name]) if name in signature else values[name]
                )
        for name, (group, members) in groups.items():
            given = {member: values.pop(member) for member in members}
            values[name] = group(**{key: it for key, it in given.items() if it is not None})
        values |= {"modelled": context.obj} if "modelled" in signature else {}
        with contextlib.suppress(BrokenPipeError):  # The reader has all that it wants.
            command(**values)

    gathered.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    gathered.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gathered


def _chosen(
    group: type[Settings], choice: frozenset[str] = Without()
) -> Iterator[tuple[str, Setting]]:
    for name, entry in group.settings().items():
        if bool(choice & {name, entry.panel}) == isinstance(choice, Only):
            yield name, entry


def _flag(name: str, entry: Setting, default: object, panel: str) -> inspect.Parameter:
    kind, text, usual = entry.kind, entry.help, entry.usual
    if get_origin(kind) is tuple and entry.bounds:
        kind, usual, entry = str, ",".join(map(str, usual)), entry._replace(metavar="LIST")
    elif get_origin(kind) is tuple:
        kind, default, text = GenericAlias(list, get_args(kind)[0]), None, f"{text} Repeatable."
    metavar = entry.metavar or "|".join(entry.choices) or _METAVARS.get(kind)
    text += f" [default: {usual}]" if usual is not None and usual is not False else ""
    option = Option(
        *entry.flags.split(),
        help=text.strip(),
        metavar=metavar,
        rich_help_panel=entry.panel or panel,
    )
    return _keyword(name, Annotated[kind | None, option], default)


def _keyword(name: str, annotation: object, default: object = ...) -> inspect.Parameter:
    default = inspect.Parameter.empty if default is ... else default
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )


def _converted(entry: Setting, value: Any) -> Any:
    """One number stands for all four of a list."""
    if get_origin(entry.kind) is not tuple or not entry.bounds:
        return tuple(value) if isinstance(value, list) else value
    try:
        numbers = tuple(int(part) for part in value.split(","))
    except ValueError:
        raise UsageError(f"{entry.flag}: {value!r} is not a list of whole numbers") from None
    return numbers * 4 if len(numbers) == 1 else numbers
