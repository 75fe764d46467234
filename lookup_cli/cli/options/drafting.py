"""Options that say how to draft, and from what."""

from dataclasses import dataclass, fields, make_dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from cache_formats.support.errors import UsageError
from lookup_cli.cli.report.terminal import note
from lookup_cli.corpus.settings import Reading
from lookup_cli.spec.catalog import LLAMA_NGRAMS, METHODS, NGRAM_METHODS, MethodOptions
from lookup_cli.spec.settings import SETTINGS, Speculation, flag_of

if TYPE_CHECKING:
    from lookup_cli.config.dialects import Config
    from lookup_cli.spec.draft_files import DraftFiles

_drafting = partial(Option, rich_help_panel="Drafting")
_draft_model = partial(Option, rich_help_panel="Draft model")
_trees = partial(Option, rich_help_panel="Trees and lookahead")
_LENGTHS = ", ".join(
    f"{m.default_length} for {name}" for name, m in METHODS.items() if m.default_length
)


@dataclass(frozen=True)
class DraftFileOptions:
    static: Annotated[
        Path | None,
        _drafting(
            "-lcs", "--lookup-cache-static", metavar="FILE", help="A cache from `lookup create`."
        ),
    ] = None
    dynamic: Annotated[
        Path | None,
        _drafting(
            "-lcd",
            "--lookup-cache-dynamic",
            metavar="FILE",
            help="A cache of earlier runs. `generate` and `serve` add to it.",
        ),
    ] = None

    references: Annotated[
        list[Path] | None,
        _drafting(
            "--reference",
            metavar="FILE",
            help="Text to draft from that is not in the prompt. Repeatable.",
        ),
    ] = None

    def files(self, reading: Reading) -> "DraftFiles":
        from lookup_cli.spec.draft_files import DraftFiles

        return DraftFiles(self.static, self.dynamic, tuple(self.references or ()), reading)


@dataclass(frozen=True)
class DraftModelOptions:
    draft_model: Annotated[
        str | None,
        _draft_model(
            "-md",
            "--model-draft",
            "--spec-draft-model",
            metavar="FILE|auto",
            help="A smaller GGUF with any tokenizer, or a draft head. "
            "auto picks one of the models on this machine.",
        ),
    ] = None
    draft_repo: Annotated[
        str | None,
        _draft_model(
            "-hfd",
            "-hfrd",
            "--hf-repo-draft",
            "--spec-draft-hf",
            metavar="REPO[:QUANT]",
            help="A draft model or head on Hugging Face.",
        ),
    ] = None
    draft_gpu_layers: Annotated[
        str | None,
        _draft_model(
            "-ngld",
            "--gpu-layers-draft",
            "--n-gpu-layers-draft",
            "--spec-draft-ngl",
            metavar="N",
            help="How many of the draft model's layers go on the GPU. [default: auto]",
        ),
    ] = None
    draft_batch_size: Annotated[
        int | None,
        _draft_model(
            "--spec-draft-batch-size",
            metavar="N",
            help="The draft model's batch size. [default: -b]",
        ),
    ] = None
    draft_p_min: Annotated[
        float | None,
        _draft_model(
            "--spec-draft-p-min",
            "--draft-p-min",
            metavar="P",
            help="The draft model stops at a token below this probability. "
            "[default: 0.75 in a draft-model chain, or 0]",
        ),
    ] = None

    def given(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name, None) for field in fields(Speculation)}
        return {name: _parsed(name, value) for name, value in values.items() if value is not None}


@dataclass(frozen=True)
class _CommonOptions(DraftModelOptions):
    configs: Annotated[
        list[str] | None,
        _drafting(
            "--speculative-config",
            metavar="JSON|FILE",
            help="vLLM, Baseten or Edge-LLM settings. Repeat it to compare several.",
        ),
    ] = None
    spec_type: Annotated[
        str | None, _drafting("--spec-type", metavar="TYPE", help=f"One of {', '.join(METHODS)}.")
    ] = None
    spec_default: Annotated[
        bool, _drafting("--spec-default", help="llama.cpp's name for --spec-type auto.")
    ] = False
    draft_n_max: Annotated[
        int | None,
        _drafting(
            "--spec-draft-n-max",
            "--draft",
            "--draft-max",
            metavar="N",
            help=f"The most tokens to draft in a row. [default: {_LENGTHS}]",
        ),
    ] = None
    draft_n_min: Annotated[
        int | None,
        _drafting(
            "--spec-draft-n-min",
            "--draft-min",
            metavar="N",
            help="Discard drafts of fewer tokens than this.",
        ),
    ] = None
    draft_top_k: Annotated[
        int | None,
        _trees(
            "--spec-draft-top-k",
            metavar="K",
            help="The children of each tree node, for a draft model or auto.",
        ),
    ] = None
    draft_steps: Annotated[
        int | None, _trees("--spec-draft-steps", metavar="S", help="The draft tree's depth.")
    ] = None
    draft_verify_size: Annotated[
        int | None,
        _trees(
            "--spec-draft-verify-size",
            metavar="V",
            help="How many of the tree's likeliest tokens are verified.",
        ),
    ] = None


def _flag_for(name: str) -> tuple[str, Any, None]:
    known = SETTINGS[name]
    option = Option(
        flag_of(name), metavar=known.metavar, help=known.help, rich_help_panel=known.panel
    )
    kind = str if known.by_key_length else type(known.high)
    return name, Annotated[kind | None, option], None


if TYPE_CHECKING:
    _AllOptions = _CommonOptions
else:
    _AllOptions = make_dataclass(
        "_AllOptions",
        [_flag_for(f.name) for f in fields(MethodOptions)],
        bases=(_CommonOptions,),
        frozen=True,
    )


@dataclass(frozen=True)
class DraftingOptions(_AllOptions):
    def one(self, default_type: str) -> dict[str, Speculation]:
        from lookup_cli.jobs.configs import combine

        given = self.given()
        # In llama.cpp a list of types means using all of them together, which is what auto does.
        if names := [name for name in self._types() if name != "none"] or self._types():
            given["spec_type"] = names[0] if len(names) == 1 else "auto"
            if len(names) > 1:
                note(f"--spec-type {','.join(names)}: runs as auto, which draws on all of them.")
        config = self._config(self.configs[-1]) if self.configs else None
        speculation = combine(given, config, default_type)
        if (
            speculation.has_draft_model
            and not speculation.uses_draft_model
            and speculation.spec_type != "none"
        ):
            flag = "-md" if self.draft_model else "-hfd"
            raise UsageError(
                f"{flag} clashes with --spec-type "
                f"{speculation.spec_type}, which uses no draft model"
            )
        return {speculation.spec_type: speculation}

    def several(self) -> dict[str, Speculation]:
        """Return the speculations to compare, by name.

        They are the types that --spec-type lists, or else the default types, and then each config.
        """
        from lookup_cli.jobs.configs import combine

        given = self.given()
        draft_model = {
            field.name: given[field.name]
            for field in fields(DraftModelOptions)
            if field.name in given
        }
        defaults = [*NGRAM_METHODS, *["draft-model"] * bool(self.draft_model or self.draft_repo)]
        names = self._types() or defaults
        chosen = {name: Speculation(**{**given, "spec_type": name}) for name in names}
        for number, argument in enumerate(self.configs or (), 1):
            config = self._config(argument)
            has_own = "draft_model" in config.settings or "draft_repo" in config.settings
            name = argument if config.where == argument else f"config {number}"
            chosen[name] = combine({} if has_own else draft_model, config, "auto")
        return chosen

    def _types(self) -> list[str]:
        names = [name.strip() for name in self.spec_type.split(",")] if self.spec_type else []
        names += ["auto"] * self.spec_default
        return list(dict.fromkeys(Speculation(spec_type=name).spec_type for name in names))

    def __post_init__(self) -> None:
        if theirs := [name for name in (self.spec_type or "").split(",") if name in LLAMA_NGRAMS]:
            note(f"--spec-type {','.join(theirs)}: runs as auto, our nearest method.")

    def _config(self, argument: str) -> "Config":
        from lookup_cli.jobs.configs import load_config

        config = load_config(argument)
        for warning in config.warnings:
            note(f"{config.where}: {warning}.")
        return config


def _parsed(name: str, value: Any) -> Any:
    if name not in SETTINGS or not SETTINGS[name].by_key_length:
        return value
    try:
        numbers = tuple(int(part) for part in value.split(","))
    except ValueError:
        raise UsageError(f"{flag_of(name)}: {value!r} is not a list of whole numbers") from None
    return numbers * 4 if len(numbers) == 1 else numbers
