"""Command lines as llama.cpp reads them, and options in reusable groups."""

import contextlib
import dataclasses
import difflib
import functools
import inspect
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from typer import Context
from typer.core import TyperCommand

from cache_formats.support.errors import UsageError
from lookup_cli.cli.report.terminal import note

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
    **dict.fromkeys(["--mmap", "--no-mmap", "--mlock", "--ignore-eos", "--jinja"], False),
    **dict.fromkeys(["--display-prompt", "--no-display-prompt"], False),
    **dict.fromkeys(
        """-ngl --gpu-layers --n-gpu-layers -fa --flash-attn -ctk --cache-type-k -ctv --cache-type-v
        -c --ctx-size -b --batch-size -ub --ubatch-size -t --threads -tb --threads-batch
        -sys --system-prompt -n --predict --n-predict -co --color -lcd --lookup-cache-dynamic
        --spec-draft-n-max --draft --draft-max --spec-draft-n-min --draft-min -s --seed --temp
        --temperature --top-k --top-p --min-p --repeat-penalty --presence-penalty --repeat-last-n
        --frequency-penalty --grammar --grammar-file -j --json-schema -jf --json-schema-file
        """.split(),  # noqa: SIM905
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


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Spread each dataclass parameter into its fields for typer, and gather them again.

    A group gets only the options that the user gave, and has its own defaults for the rest.
    """
    parameters = [inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=Context)]
    groups: dict[str, Any] = {}
    for name, parameter in inspect.signature(command).parameters.items():
        if dataclasses.is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            parameters += [
                inspect.Parameter(
                    f.name, parameter.KEYWORD_ONLY, default=f.default, annotation=f.type
                )
                for f in dataclasses.fields(parameter.annotation)
            ]
        else:
            parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))

    @functools.wraps(command)
    def spread(context: Any, **values: Any) -> None:
        given = {name for name in values if context.get_parameter_source(name).name != "DEFAULT"}
        for name, group in groups.items():
            options = {field.name: values.pop(field.name) for field in dataclasses.fields(group)}
            values[name] = group(**{key: options[key] for key in given & options.keys()})
        with contextlib.suppress(BrokenPipeError):  # The reader has all that it wants.
            command(**values)

    spread.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    spread.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return spread
