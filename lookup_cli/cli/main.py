"""The `lookup` program: its commands, and how each kind of failure ends."""

import errno
import gc
import importlib
import io
import os
import sys
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from cache_formats.support.errors import (
    InputError,
    OutOfMemoryError,
    UsageError,
    address_space_limit,
)
from lookup_cli.base.threads import leave, unwind_on_termination
from lookup_cli.cli.command_lines.commands import (
    GenerateCommand,
    LlamaStyleCommand,
    ModelCommand,
    ServerCommand,
    StandInCommand,
)
from lookup_cli.cli.parsing import with_flags
from lookup_cli.cli.report.terminal import note, silence
from lookup_cli.spec.settings import ModelledSeconds

# Each is a function in the module of its name, which is imported only when it is needed.
_COMMANDS: dict[str, type[LlamaStyleCommand]] = {
    "generate": GenerateCommand,
    "serve": ServerCommand,
    "create": StandInCommand,
    "merge": LlamaStyleCommand,
    "stats": StandInCommand,
    "tokenize": ModelCommand,
    "inspect": LlamaStyleCommand,
    "bench": ModelCommand,
    "config": LlamaStyleCommand,
    "models": LlamaStyleCommand,
}
_OWN_FLAGS = ("-h", "--help", "--version", "--install-completion", "--show-completion")
INTERRUPTED = 130
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"lookup {version('lookup-cli')}")
        raise typer.Exit


def _overview(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Faster answers from local language models, token for token the same.

    Options without a command go to `generate`, as they would to llama-lookup.

    \b
    Example:
      lookup generate --chat -f data/edit-prompt.txt --temp 0
    """


def make_app(first_word: str = "") -> typer.Typer:
    """Building options is slow, so it builds only those that a line with this start can use."""
    app = typer.Typer(
        callback=_overview,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    only_lists = first_word in _OWN_FLAGS and "_LOOKUP_COMPLETE" not in os.environ
    for name in [first_word] if first_word in _COMMANDS else _COMMANDS:
        command = getattr(importlib.import_module(f"lookup_cli.cli.commands.{name}"), name)
        function = (lambda: None) if only_lists else with_flags(command)
        app.command(name, cls=_COMMANDS[name], help=command.__doc__)(function)
    return app


def run(args: Sequence[str], modelled: ModelledSeconds | None = None) -> int:
    """Run one command line, and return its exit status. `modelled` is as in `LoadedModel`."""
    if args and args[0].startswith("-") and args[0] not in _OWN_FLAGS:
        args = ["generate", *args]
    args = list(args) or ["--help"]
    try:
        if args[0] == "chat":
            raise UsageError("chat: no such command; `lookup generate` without a prompt is a chat")
        status = make_app(args[0])(args, prog_name="lookup", standalone_mode=False, obj=modelled)
        sys.stdout.flush()
    except InputError as error:
        note(f"lookup: {error}")
        return 2 if isinstance(error, UsageError) else 1
    except typer.TyperException as error:
        note(f"lookup: {' '.join(error.format_message().split())}")
        return error.exit_code
    except (KeyboardInterrupt, typer.Abort):
        return INTERRUPTED
    except BrokenPipeError:
        return 0
    except (MemoryError, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.ENOMEM:
            note(f"lookup: {error.filename or 'output'}: {error.strerror or error}")
        else:
            note(f"lookup: {_out_of_memory(error)}")
        return 1
    return status or 0


def _out_of_memory(error: BaseException) -> str:
    subject = f" for {error}" if isinstance(error, OutOfMemoryError) else ""
    if (limit := address_space_limit()) is not None:
        return f"out of memory{subject}; raise `ulimit -v`, which allows {limit / 1e6:,.0f} MB"
    return f"out of memory{subject}; lower --memory, -c or -t"


def _reopen_closed_streams() -> None:
    """In order, so that each gets its own number, which a cache would otherwise take."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115


def main(*command: str) -> NoReturn:
    # We never multiply matrices with numpy, and its idle threads would compete with the model's.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports make many objects and little garbage, and collecting took a tenth of the start.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    unwind_on_termination()
    _reopen_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    status = run([*command, *sys.argv[1:]])
    try:
        sys.stdout.flush()
    except OSError:  # It has been reported. Python would report it again on its way out.
        silence(sys.stdout)
    leave(status, in_a_hurry=status == INTERRUPTED)


def main_create() -> NoReturn:
    main("create")


def main_merge() -> NoReturn:
    main("merge")


def main_stats() -> NoReturn:
    main("stats")
