"""Flags and a config file to one Speculation, checked against the models before they load."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cache_formats.support.errors import UsageError
from lookup_cli.config.capacity import Capacity, plan_for
from lookup_cli.corpus.settings import Input
from lookup_cli.corpus.text import read_small_text
from lookup_cli.llama.opening import open_tokenizer
from lookup_cli.llama.placement_settings import layers_of
from lookup_cli.llama.settings import Engine, round_context
from lookup_cli.models.hub import looks_like_a_repository
from lookup_cli.spec.catalog import DEFAULT_DRAFT
from lookup_cli.spec.settings import Speculation, flag_of

if TYPE_CHECKING:
    from lookup_cli.config.dialects import Config


def load_config(argument: str) -> "Config":
    """Read inline JSON, or a JSON or YAML file."""
    from lookup_cli.config.dialects import read_config
    from lookup_cli.config.documents import MAX_CONFIG_BYTES

    if argument.lstrip().startswith(("{", "[")):
        config, folder = read_config(argument, "--speculative-config"), Path()
    else:
        text = read_small_text(Input(Path(argument)), MAX_CONFIG_BYTES).decode()
        config, folder = read_config(text, argument), Path(argument).parent
    # vLLM's `model` is a path or a repository.
    if (model := config.settings.get("draft_model")) and not _exists(Path(model)):
        if _exists(folder / model):
            config.settings["draft_model"] = str(folder / model)
        elif looks_like_a_repository(model):
            config.settings["draft_repo"] = config.settings.pop("draft_model")
    return config


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except (OSError, ValueError):
        return False


def combine(flags: Mapping[str, Any], config: "Config | None", default_type: str) -> Speculation:
    settings = dict(config.settings) if config else {}
    for name, value in flags.items():
        # Two flags may override a config: `--spec-type none`, which users add to get a baseline,
        # and p-min, which no dialect has a field for.
        yields = name == "draft_p_min" or (name, value) == ("spec_type", "none")
        if config and not yields and settings.get(name, value) != value:
            raise UsageError(
                f"{flag_of(name)} {value} clashes with {config.where}, "
                f"which makes it {settings[name]}"
            )
        settings[name] = value
    if "spec_type" not in settings:
        tentative = Speculation(**settings)
        tree_type = "draft-model" if tentative.has_draft_model else "auto"
        settings["spec_type"] = tree_type if tentative.has_tree_shape else default_type
    return Speculation(**settings)


def plan_run(
    speculation: Speculation, model: Path | None, engine: Engine, *, offline: bool = False
) -> tuple[Speculation, Capacity]:
    """Check all that can be checked without loading weights.

    Return the speculation, with any draft model resolved to a local file, and its batch sizes.
    """
    layers_of("-ngld", speculation.draft_gpu_layers or 0)
    plan = plan_for(speculation, engine.batch_size, round_context(engine.ctx_size))
    if model is None or not (
        speculation.uses_draft_model or speculation.is_tree or speculation.has_tree_shape
    ):
        return speculation, plan
    main = open_tokenizer(model)
    plan = plan_for(
        speculation, engine.batch_size, round_context(engine.ctx_size or main.model.trained_context)
    )
    if not speculation.uses_draft_model:
        return speculation, plan
    from lookup_cli.jobs.draft_choice import with_draft_file

    return with_draft_file(speculation, main, offline=offline), plan


def step_warnings(plan: Capacity, engine: Engine) -> list[str]:
    """Return a warning if the steps are too large to be exact with any model."""
    if plan.largest_step <= DEFAULT_DRAFT:  # The common case, which then need not load llama.cpp.
        return []
    from lookup_cli.llama.backend import own_kernels_for
    from lookup_cli.llama.exactness import LLAMA_ATTENTION
    from lookup_cli.llama.gpus.layout import Layout

    cause = f"a step holds up to {plan.largest_step + 1} tokens, and {LLAMA_ATTENTION.cause}"
    return [] if own_kernels_for(engine) and not Layout.asked_by(engine).uses_gpu else [cause]


def prepared(
    speculation: Speculation, model: Path | None, engine: Engine, *, offline: bool = False
) -> Speculation:
    """Return the speculation as `plan_run` resolves it, and log the plan's warnings."""
    speculation, plan = plan_run(speculation, model, engine, offline=offline)
    for warning in plan.warnings:
        logging.getLogger("lookup").warning(f"Note: {warning}.")
    return speculation
