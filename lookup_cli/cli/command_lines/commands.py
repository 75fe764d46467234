"""Turning a command line for llama.cpp, its variables and the user's presets into one for typer."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from typer.core import TyperCommand

from cache_formats.support.errors import UsageError
from lookup_cli.base.settings import Settings
from lookup_cli.cli.command_lines.flags import MODEL_SETTINGS, Flags, Words, grouped
from lookup_cli.cli.command_lines.foreign_flags import COMMON, OF_ITS_TOOLS, OF_SERVERS, Foreign
from lookup_cli.cli.command_lines.line import CommandLine
from lookup_cli.cli.command_lines.presets import Presets
from lookup_cli.cli.command_lines.variables import PREFIX, words_for
from lookup_cli.cli.options.server import (
    DOOR_SETTINGS,
    DoorOptions,
    ManyModels,
    ServedOptions,
)
from lookup_cli.cli.parsing import LINE, RECEIVER
from lookup_cli.cli.report.terminal import note, quiet_note
from lookup_cli.server.listening import ROUTER_VARIABLE

# The flags with which a command's help begins, in this order.
_COMMON = {
    "generate": "-m -hf -p -f --chat -sys -n --temp -s -c -lcs -lcd -md --prompt-cache --check",
    "serve": "-m -hf --host --port --api-key -c -np -lcs -lcd -md --prompt-cache --log-requests",
    "create": "-m -hf -f -lcs --include --exclude",
    "stats": "-m -hf -f -lcs -lcd --verify-cost --hold-out --compare --spec-type",
    "tokenize": "-m -hf -f -o",
    "inspect": "-m -hf --after --top",
    "bench": "-m -hf -f --limit -n -lcs -lcd -md --spec-type --curve",
}


def _flags_of(*groups: type[Settings]) -> dict[str, int]:
    entries = (entry for group in groups for entry in group.settings().values())
    return {flag: int(it.kind is not bool) for it in entries for flag in it.spellings}


class LlamaStyleCommand(TyperCommand):
    """Matches single-dash flags as whole words. Left alone, typer reads `-mli` as `-m li`."""

    foreign: ClassVar[dict[str, Foreign]] = COMMON

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if ctx.resilient_parsing:
            return super().parse_args(ctx, args)
        self._flags = flags = Flags(str(self.name), self.get_params(ctx), self.foreign)
        words = list(grouped(args, flags.num_values))
        wants_help = bool({"-h", "--help"} & {it.flag for it in words})
        words, said = flags.checked(words if wants_help else self._with_variables(words))
        stray = [it.values[0] for it in words if not it.flag and it.values != ["--"]]
        if stray and "-f" in flags.options:
            raise UsageError(f"{stray[0]}: needs a flag: -f for a file or folder, -p for text")
        if said:
            note(said)
        line = CommandLine(flags, tuple(words), partial(self._arguments, ctx), self._passed(words))
        ctx.meta[LINE] = line
        own = line if wants_help else self._with_presets(ctx, line)
        with own.blaming_presets():
            return super().parse_args(ctx, own.spelled)

    def invoke(self, ctx: Any) -> Any:
        with ctx.meta[LINE].blaming_presets():
            return super().invoke(ctx)

    def help_records(self, ctx: Any) -> Iterator[tuple[list[str], str, tuple[str, str]]]:
        """Yield each parameter's spellings, its section, and its line of help."""
        for param in self.get_params(ctx):
            if record := param.get_help_record(ctx):
                default = "Arguments" if param.param_type_name == "argument" else "Options"
                yield param.opts, getattr(param, "rich_help_panel", None) or default, record

    def format_options(self, ctx: Any, formatter: Any) -> None:
        common, sections = dict.fromkeys(_COMMON.get(str(self.name), "").split()), defaultdict(list)
        for spellings, title, record in self.help_records(ctx):
            if flag := next((it for it in spellings if it in common), None):
                common[flag] = record
            else:
                sections[title].append(record)
        first = {"Arguments": sections.pop("Arguments", []), "Common": list(common.values())}
        for title, records in (first | sections).items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)

    def _with_variables(self, words: list[Words]) -> list[Words]:
        return words

    def _with_presets(self, ctx: Any, line: CommandLine) -> CommandLine:
        return line

    def _passed(self, words: list[Words]) -> dict[str, int]:
        """Return the flags that variables and presets hold for another command."""
        return {}

    def _arguments(self, first: Any, words: list[str]) -> dict[str, Any]:
        """Return what the command's function would be called with, for another line."""
        ctx, found = self.context_class(self, obj=first.obj), dict[str, Any]()
        ctx.meta.update(first.meta | {RECEIVER: found.update})
        super().parse_args(ctx, words)
        super().invoke(ctx)
        return found


class ModelCommand(LlamaStyleCommand):
    def _with_variables(self, words: list[Words]) -> list[Words]:
        """Add the LLAMA_ARG_ variables. The line's own flags win."""
        flags, passed = self._flags, self._passed(words)
        settled = flags.settled_by(it.flag for it in words)
        used, unknown, added = list[str](), [], list[Words]()
        for variable, value in sorted(os.environ.items()):
            if not (variable.startswith(PREFIX) and value):
                continue
            if (own := words_for(variable, value, flags.num_values)) is None:
                unknown.append(variable)
            elif found := [
                it
                for it in grouped(own, flags.num_values)
                if flags.setting(it.flag) not in settled
                and (self.name == "serve" or (it.flag in flags.options and it.flag not in passed))
            ]:
                used, added = [*used, variable], added + found
        remarks = [f"From the environment: {', '.join(used)}."] if used else []
        if unknown and self.name == "serve":  # To the others, a server's variables are unknown too.
            remarks.append(f"{', '.join(unknown)}: llama-server has no such variable.")
        if remarks:
            note(" ".join(remarks))
        return added + words

    def _passed(self, words: list[Words]) -> dict[str, int]:
        """They are mostly set for a server, whose --tools and -np mean other things."""
        passed = {flag: it.num_values for flag, it in OF_SERVERS.items()}
        if not any(it.flag == "--batch" for it in words):
            passed |= dict.fromkeys(("-np", "--parallel", "--max-num-seqs"), 1)
        return passed | _flags_of(DoorOptions, ManyModels, ServedOptions)


class GenerateCommand(ModelCommand):
    def _with_presets(self, ctx: Any, line: CommandLine) -> CommandLine:
        return _noting_presets(ctx, line, line.with_presets([Presets.of_the_user()]))


class StandInCommand(ModelCommand):
    """Takes a command line for llama.cpp's tool, and names the flags in it that do nothing here."""

    foreign = COMMON | OF_ITS_TOOLS


class ServerCommand(ModelCommand):
    foreign = COMMON | OF_SERVERS

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        renamed = (re.sub("^--max[-_]model[-_]len(?==|$)", "--ctx-size", word) for word in args)
        return super().parse_args(ctx, list(renamed))

    def _with_variables(self, words: list[Words]) -> list[Words]:
        """A router has added the variables and presets already."""
        return words if ROUTER_VARIABLE in os.environ else super()._with_variables(words)

    def _with_presets(self, ctx: Any, line: CommandLine) -> CommandLine:
        """A router lays each model's presets under the line itself."""
        if ROUTER_VARIABLE in os.environ:
            return line
        users = Presets.of_the_user()
        if len(line.models) > 1 and (stray := [it for it in line.models if not it.flag]):
            cause = "has no flag, and another model is named already; give each with -m or -hf"
            raise UsageError(f"{stray[-1].values[-1]}: {cause}")
        with_door = line.over(users.applying_to(), only=DOOR_SETTINGS)
        if not with_door.needs_a_router:
            return _noting_presets(ctx, line, with_door.with_served_presets(Presets({}), users))
        ctx.meta[LINE] = with_door
        return with_door.without(MODEL_SETTINGS).over(users.applying_to(), only={"prompt_cache"})

    def _passed(self, words: list[Words]) -> dict[str, int]:
        texts = "-sys", "--system-prompt", "-co", "--color"
        switches = "--chat", "--check", "--display-prompt", "--no-display-prompt"
        return dict.fromkeys(texts, 1) | dict.fromkeys(switches, 0)


def _noting_presets(ctx: Any, typed: CommandLine, line: CommandLine) -> CommandLine:
    """The command gets the line as it was typed, with what is known of its presets."""
    for said in line.notes:
        note(said)
    origins = {it.flag: line.from_presets.get(line.flags.setting(it.flag)) for it in line.words}
    if added := {flag: section.path for flag, section in origins.items() if section}:
        quiet_note(f"From {next(iter(added.values()))}: {', '.join(added)}.")
    ctx.meta[LINE] = replace(typed, from_presets=line.from_presets, section=line.section)
    return line
