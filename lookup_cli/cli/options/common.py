"""Options that several commands share: output, model, input and budget."""

import os
import re
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from typer import Option

from cache_formats.identity import Format
from cache_formats.support.errors import InputError, UsageError
from lookup_cli.cli.report.terminal import note, show_log
from lookup_cli.corpus.settings import INPUT_FORMATS, Input, Reading
from lookup_cli.jobs.settings import DEFAULT_MEMORY, Budget
from lookup_cli.llama.settings import DEFAULT_REPO
from lookup_cli.models.hub import fetch_model, looks_like_a_repository

if TYPE_CHECKING:
    from lookup_cli.corpus.documents import Corpus

_model = partial(Option, rich_help_panel="Model")
_input = partial(Option, rich_help_panel="Input")

Threads = Annotated[
    int | None,
    Option("-t", "--threads", metavar="N", help="Threads. [default: the physical cores]"),
]
Force = Annotated[
    bool, Option("--force", help="Replace the output even if it is another kind of file.")
]
OutputFormat = Annotated[
    Format | None,
    Option(
        "--format", help="The cache's format. [default: mapped for a .lkc, and otherwise llama]"
    ),
]


class TracksGiven:
    """A base for options whose help shows a default, and that must know if the flag was given."""

    _given: frozenset[str]

    def __new__(cls, **arguments: Any) -> Self:
        options = super().__new__(cls)
        object.__setattr__(options, "_given", frozenset(arguments))
        return options


@dataclass(frozen=True)
class LogOptions:
    verbose: Annotated[
        bool, Option("-v", "--verbose", "--log-verbose", help="Show llama.cpp's log.")
    ] = False

    def __post_init__(self) -> None:
        show_log(verbose=self.verbose)


@dataclass(frozen=True)
class OutputOptions(LogOptions):
    as_json: Annotated[bool, Option("--json", help="Print one JSON object, and nothing else.")] = (
        False
    )


@dataclass(frozen=True)
class ModelOptions:
    model: Annotated[
        Path | None,
        _model(
            "-m", "--model", metavar="FILE", help="A GGUF model, or a name from `lookup models`."
        ),
    ] = None
    hf_repo: Annotated[
        str | None,
        _model("-hf", "-hfr", "--hf-repo", metavar="REPO[:QUANT]", help="A model on Hugging Face."),
    ] = None
    hf_file: Annotated[
        str | None,
        _model(
            "-hff",
            "--hf-file",
            metavar="FILE",
            help="A file in the -hf repository, instead of a QUANT.",
        ),
    ] = None
    hf_token: Annotated[
        str | None,
        _model(
            "-hft",
            "--hf-token",
            metavar="TOKEN",
            help="A Hugging Face access token, for gated models. [default: $HF_TOKEN]",
        ),
    ] = None
    offline: Annotated[
        bool, _model("--offline", help="Use only models that are downloaded already.")
    ] = False

    def __post_init__(self) -> None:
        if self.model and self.hf_repo:
            raise UsageError("-m and -hf both name a model; give one")
        if self.hf_token is not None:
            if not re.fullmatch("[!-~]+", self.hf_token):
                raise UsageError("-hft: a token is one word of ASCII")
            os.environ["HF_TOKEN"] = self.hf_token  # For the draft model's repository too.
        if self.model and not os.path.lexists(self.model):
            from lookup_cli.models.local import model_file

            object.__setattr__(self, "model", model_file(self.model))
        if looks_like_a_repository(name := str(self.model)):
            raise InputError(f"{name}: no such file; for a Hugging Face repository use -hf, not -m")
        if self.hf_file and not self.hf_repo:
            raise UsageError("-hff names a file in a repository, so it needs -hf")

    def find(self) -> Path | None:
        return self._fetch(self.hf_repo) if self.hf_repo else self.model

    def find_or_default(self) -> Path:
        if path := self.find():
            return path
        note(f"No -m or -hf was given, so the model is {DEFAULT_REPO}.")
        return self._fetch(DEFAULT_REPO)

    def _fetch(self, repo: str) -> Path:
        return fetch_model(repo, self.hf_file, offline=self.offline)


@dataclass(frozen=True)
class InputOptions:
    files: Annotated[
        list[Path] | None,
        _input(
            "-f", "--file", metavar="FILE", help="A file, a folder, or - for stdin. Repeatable."
        ),
    ] = None
    binary_files: Annotated[
        list[Path] | None,
        _input(
            "-bf",
            "--binary-file",
            metavar="FILE",
            help="Like -f, but the bytes are not decoded or decompressed.",
        ),
    ] = None
    prompt: Annotated[
        str | None, _input("-p", "--prompt", metavar="TEXT", help="Text to use as the input.")
    ] = None
    escape: Annotated[
        bool | None,
        _input(
            "--escape/--no-escape",
            "-e",
            help=r"Read escapes such as \n and \t. [default: in a raw -p, not in a message]",
        ),
    ] = None
    encoding: Annotated[
        str | None,
        _input(
            "--encoding", metavar="NAME", help="The encoding of files that are not UTF-8 or UTF-16."
        ),
    ] = None

    @property
    def inputs(self) -> list[Input]:
        binary = [Input(path, binary=True) for path in self.binary_files or ()]
        return [*map(Input, self.files or ()), *binary]

    def reading(self) -> Reading:
        return Reading(encoding=self.encoding, escape=bool(self.escape))

    def typed(self, text: str, *, is_message: bool = False) -> bytes:
        """Return text from the command line. A message may hold code, so its escapes need -e."""
        from lookup_cli.corpus.text import unescape

        escapes = not is_message if self.escape is None else self.escape
        return unescape(os.fsencode(text)) if escapes else os.fsencode(text)


@dataclass(frozen=True)
class CorpusOptions(InputOptions):
    field: Annotated[
        str | None,
        _input("--field", metavar="NAME", help="The field to read from each record of a log."),
    ] = None
    input_format: Annotated[
        str | None,
        _input(
            "--input-format",
            metavar="|".join(INPUT_FORMATS),
            help="How to parse the files. [default: by each file's suffix]",
        ),
    ] = None
    include: Annotated[
        list[str] | None,
        _input(
            "--include", metavar="GLOB", help="In a folder, read only matching files. Repeatable."
        ),
    ] = None
    exclude: Annotated[
        list[str] | None,
        _input("--exclude", metavar="GLOB", help="Skip matching files and folders. Repeatable."),
    ] = None

    def corpus(
        self, *, expects_logs: bool = False, prompt_field: str | None = None, is_chat: bool = False
    ) -> "Corpus":
        if not self.inputs and self.prompt is None:
            raise UsageError("there is nothing to read; give -f FILE")
        if not self.files and self.input_format not in (None, "text"):
            raise UsageError("--input-format: applies to the files that follow -f")
        from lookup_cli.corpus.documents import Corpus

        reading = replace(
            self.reading(),
            field=self.field,
            prompt_field=prompt_field,
            input_format=self.input_format and self.input_format.lower(),
            include=tuple(self.include or ()),
            exclude=tuple(self.exclude or ()),
        )
        text = None if self.prompt is None else self.typed(self.prompt, is_message=is_chat)
        return Corpus(self.inputs, reading, text, expects_logs=expects_logs)


@dataclass(frozen=True)
class BudgetOptions:
    memory: Annotated[
        str,
        Option(
            "--memory", metavar="SIZE", help="The memory for counts. The rest spills to --scratch."
        ),
    ] = DEFAULT_MEMORY
    scratch: Annotated[
        Path | None,
        Option(
            "--scratch",
            metavar="FOLDER",
            help="Where to put temporary files. [default: the output's folder]",
        ),
    ] = None

    def budget(self) -> Budget:
        return Budget.parse(self.memory, self.scratch)
