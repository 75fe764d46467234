"""Options that several commands share: output, model and input."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit

from cache_formats.support.errors import InputError, UsageError
from lookup_cli.base.settings import Settings, setting
from lookup_cli.cli.parsing import Only, Without
from lookup_cli.cli.report.terminal import note, show_log
from lookup_cli.corpus.settings import Input, Reading
from lookup_cli.jobs.settings import Counting
from lookup_cli.llama.settings import DEFAULT_REPO, Engine
from lookup_cli.models.hub import fetch_model, looks_like_a_repository
from lookup_cli.spec.settings import DraftFiles, Speculation, warn_of_unused

if TYPE_CHECKING:
    from lookup_cli.corpus.documents import Corpus


@dataclass(frozen=True)
class OutputOptions(Settings):
    verbose: bool = setting("-v --verbose --log-verbose", "Show llama.cpp's log.", False)
    log_file: Path | None = setting("--log-file", "Add the notes and the log to this file too.")
    as_json: bool = setting("--json", "Print one JSON object, and nothing else.", False)
    force: bool = setting(
        "--force", "Replace the output even if it is another kind of file.", False
    )

    def __post_init__(self) -> None:
        show_log(verbose=self.verbose, file=self.log_file)


Printing = Annotated[OutputOptions, Without({"force"})]  # For a command that writes no file.
Threads = Annotated[Counting, Only({"threads"})]


@dataclass(frozen=True)
class ModelOptions(Settings):
    PANEL = "Model"

    model: Path | None = setting("-m --model", "A GGUF model, or a name from `lookup models`.")
    hf_repo: str | None = setting(
        "-hf -hfr --hf-repo", "A model on Hugging Face.", metavar="REPO[:QUANT]"
    )
    hf_file: str | None = setting(
        "-hff --hf-file", "A file in the -hf repository, instead of a QUANT.", metavar="FILE"
    )
    hf_token: str | None = setting(
        "-hft --hf-token", "An access token, for gated models.", usual="$HF_TOKEN", metavar="TOKEN"
    )
    offline: bool = setting("--offline", "Use only models that are downloaded already.", False)
    list_devices: bool = setting(
        "--list-devices", "List the GPUs that can be used, and exit.", False
    )

    def __post_init__(self) -> None:
        if self.list_devices:
            from lookup_cli.llama.gpus.devices import gpus

            print("Available devices:", *gpus() or ["(none)"], sep="\n  ")
            raise Exit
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

    def with_named(self, named: str | None) -> "ModelOptions":
        """Take a word without a flag for what -m or -hf would take."""
        if named is None:
            return self
        if looks_like_a_repository(named):
            return replace(self, hf_repo=named)
        return replace(self, model=Path(named))

    def find(self) -> Path | None:
        return self._fetch(self.hf_repo) if self.hf_repo else self.model

    def find_or_default(self) -> Path:
        if path := self.find():
            return path
        note(f"No -m or -hf was given, so the model is {DEFAULT_REPO}.")
        return self._fetch(DEFAULT_REPO)

    def find_for(
        self, speculation: Speculation, files: DraftFiles, engine: Engine
    ) -> tuple[Path, Speculation]:
        """Return the model, and the speculation with any draft model as a checked, local file."""
        self.check_for(speculation, files, engine)
        return (path := self.find_or_default()), self.prepared(speculation, path, engine)

    def check_for(self, speculation: Speculation, files: DraftFiles, engine: Engine) -> None:
        """What needs no model is refused before a download."""
        from lookup_cli.jobs.configs import plan_run

        warn_of_unused([speculation], files)
        plan_run(speculation, None, engine)

    def prepared(self, speculation: Speculation, path: Path, engine: Engine) -> Speculation:
        from lookup_cli.jobs.configs import prepared

        return prepared(speculation, path, engine, offline=self.offline)

    def _fetch(self, repo: str) -> Path:
        return fetch_model(repo, self.hf_file, offline=self.offline)


@dataclass(frozen=True, kw_only=True)
class InputOptions(Reading):
    files: tuple[Path, ...] = setting("-f --file", "A file, a folder, or - for stdin.", ())
    binary_files: tuple[Path, ...] = setting(
        "-bf --binary-file", "Like -f, but the bytes are not decoded or decompressed.", ()
    )
    prompt: str | None = setting("-p --prompt", "Text to use as the input.")

    @property
    def inputs(self) -> list[Input]:
        return [*map(Input, self.files), *(Input(path, binary=True) for path in self.binary_files)]

    def reading(self) -> Reading:
        """For files that are no corpus, such as a prompt or a reference."""
        return Reading(encoding=self.encoding, escape=self.escape)

    def typed(self, text: str, *, is_message: bool = False) -> bytes:
        """Return text from the command line. A message may hold code, so its escapes need -e."""
        from lookup_cli.corpus.text import unescape

        escapes = not is_message if self.escape is None else self.escape
        return unescape(os.fsencode(text)) if escapes else os.fsencode(text)

    def corpus(self, *, expects_logs: bool = False, is_chat: bool = False) -> "Corpus":
        if not self.inputs and self.prompt is None:
            raise UsageError("there is nothing to read; give -f FILE")
        if not self.files and self.input_format not in (None, "text"):
            raise UsageError("--input-format: applies to the files that follow -f")
        from lookup_cli.corpus.documents import Corpus

        text = None if self.prompt is None else self.typed(self.prompt, is_message=is_chat)
        return Corpus(self.inputs, self, text, expects_logs=expects_logs)


CorpusOptions = Annotated[InputOptions, Without({"prompt_field"})]
