"""Which draft model or head a run uses, checked against the main model before weights load."""

import contextlib
import logging
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from cache_formats.support.errors import InputError, UsageError
from lookup_cli.llama.heads.facts import HeadFacts, check_fit, head_in
from lookup_cli.llama.heads.kinds import TITLES
from lookup_cli.llama.opening import open_tokenizer
from lookup_cli.llama.shards import weights_size
from lookup_cli.models.hub import fetch_model
from lookup_cli.models.local import LocalModel, local_models, model_file
from lookup_cli.spec.settings import Speculation

if TYPE_CHECKING:
    from lookup_cli.llama.tokenizer import Tokenizer

# A draft model's size as a share of the main model's. On a CPU a step's cost is about proportional
# to size.
_MAX_SHARE, _BEST_SHARE = 1 / 3, 1 / 15
_SUGGESTED, _SUGGESTED_BYTES = "HuggingFaceTB/SmolLM2-135M-Instruct", 145_000_000
_log = logging.getLogger("lookup")


def with_draft_file(speculation: Speculation, main: "Tokenizer", *, offline: bool) -> Speculation:
    """Return the speculation with `draft_model` as a local file, or None for built-in MTP."""
    if speculation.draft_model == "auto" and not os.path.lexists("auto"):
        return _with_found(speculation, main)
    if speculation.draft_repo:
        path = fetch_model(speculation.draft_repo, offline=offline)
    elif speculation.draft_model:
        path = model_file(Path(speculation.draft_model))
    elif head := head_of(speculation, main.model.path):
        return _within(speculation, head)
    elif kind := speculation.method.head:
        raise InputError(
            f"{main.model.path}: has no {TITLES[kind]} head of its own; give -md FILE or -hfd REPO"
        )
    else:
        raise UsageError("--spec-type draft-model needs a draft model; give -md FILE or -hfd REPO")
    return _checked(speculation, path, main)


def head_of(speculation: Speculation, model: Path | None) -> HeadFacts | None:
    path = speculation.draft_model or model
    head = head_in(Path(path)) if path else None
    return head if head and speculation.uses_head(head.kind, is_alone=head.is_alone) else None


def _checked(speculation: Speculation, path: Path, main: "Tokenizer") -> Speculation:
    speculation, model = (
        replace(speculation, draft_repo=None, draft_model=str(path)),
        main.model.path,
    )
    head, other = head_in(path), open_tokenizer(path)
    if head and head.is_alone and speculation.spec_type == "draft-model":
        speculation = replace(speculation, spec_type=f"draft-{head.kind.name}")
    if (kind := speculation.method.head) and not (head and head.kind.runs_as(kind)):
        raise InputError(f"{path}: cannot draft for {model}: it is no {TITLES[kind]} head")
    if not (head and (kind or head.is_alone)):
        return speculation  # A whole model drafts, with any tokenizer.
    check_fit(head, model)
    if not _is_sibling(other, main):
        raise InputError(
            f"{path}: cannot draft for {model}: "
            f"its tokenizer is that of {other.vocabulary}, not of {main.vocabulary}"
        )
    return _within(speculation, head)


def _within(speculation: Speculation, head: HeadFacts) -> Speculation:
    """Say so if the head cannot guess as far as it is asked to."""
    asked = speculation.draft_n_max or speculation.draft_steps or 0
    if speculation.method.head and asked > head.max_length:
        _log.warning(f"{head.path} guesses {head.max_length} tokens at most, so drafts end there.")
    return speculation


def _with_found(speculation: Speculation, main: "Tokenizer") -> Speculation:
    alone = replace(speculation, draft_model=None)
    if head_of(alone, main.model.path):
        _log.info("-md auto: drafting with the model's own MTP layers.")
        return alone
    best: tuple[LocalModel, Speculation] | None = None
    for model in _candidates(main.model.path):
        with contextlib.suppress(InputError):
            found, other = _checked(speculation, model.path, main), open_tokenizer(model.path)
            if _can_draft(other) and _is_sibling(other, main):  # So is every head that fits.
                best = model, found
                break
            best = best or ((model, found) if _can_draft(other) and other.merges_bytes else None)
    if best:
        _log.info(f"-md auto: drafting with {best[0].name} in {best[0].path.parent}.")
        return best[1]
    cause = (
        "-md auto: no head here fits the model, and no model's file is a third of its size or less"
    )
    is_large = _MAX_SHARE * weights_size(main.model.path) >= _SUGGESTED_BYTES
    remedy = (
        f"`lookup models --fetch {_SUGGESTED}` fetches one"
        if is_large
        else "-md FILE or -hfd REPO takes any"
    )
    if alone.uses_draft_model:
        raise InputError(f"{cause}; {remedy}")
    _log.warning(f"{cause}, so none is used; {remedy}.")
    return alone


def _candidates(path: Path) -> list[LocalModel]:
    """Return the local models that may draft for `path`, best first.

    Heads come first, starting with those in the model's folder. Small models follow.
    """
    size, heads, small = weights_size(path), [], []
    for model in local_models(path.parent):
        with contextlib.suppress(InputError):
            if (head := head_in(model.path)) and head.is_alone:
                heads.append(model)
            elif model.size <= _MAX_SHARE * size:
                small.append(model)
    small.sort(key=lambda model: (abs(math.log(model.size / size / _BEST_SHARE)), model.name))
    return heads + small


def _is_sibling(other: "Tokenizer", main: "Tokenizer") -> bool:
    return other.vocabulary.fingerprint == main.vocabulary.fingerprint


def _can_draft(tokenizer: "Tokenizer") -> bool:
    """A model for embeddings cannot."""
    metadata = tokenizer.model.metadata
    return metadata(f"{metadata('general.architecture')}.pooling_type") in (None, "0")
