"""The batch sizes that a Speculation needs, checked before any weights are loaded."""

from dataclasses import dataclass

from cache_formats.support.errors import UsageError
from lookup_cli.llama.settings import MAX_BRANCHES, MAX_DRAFT
from lookup_cli.spec.settings import Speculation


@dataclass(frozen=True)
class Capacity:
    """The field names are the JSON keys of `config`. Sizes are in drafted tokens."""

    largest_step: int
    largest_verification: int
    largest_proposal: int
    effective_proposal_size: int
    runtime_batch: int
    warnings: list[str]


def plan_for(speculation: Speculation, batch_size: int, context_size: int | None) -> Capacity:
    step, warnings = speculation.max_nodes, []
    # A step's batch also holds the last real token, and all of it must fit the context.
    room = {"-b": batch_size - 1, "-c": context_size - 2 if context_size else MAX_DRAFT}
    option = min(room, key=room.__getitem__)
    verification = min(room[option], MAX_DRAFT)
    runtime_batch = min(batch_size, speculation.draft_batch_size or batch_size)
    # In a tree, each token that the draft engine evaluates may need a sequence of its own.
    proposal = min(runtime_batch, MAX_BRANCHES) if speculation.is_tree else runtime_batch

    if check := speculation.method.check:
        warnings += check(speculation, verification, option)
    elif speculation.has_tree_shape:
        steps, top_k = speculation.max_length, speculation.draft_top_k or 1
        if steps * top_k > proposal and (speculation.draft_steps or speculation.uses_draft_model):
            limiting = "--spec-draft-batch-size" if runtime_batch < batch_size else "-b"
            remedy = f"raise {limiting}" if proposal == runtime_batch else "lower one of them"
            raise UsageError(
                f"--spec-draft-steps {steps} x --spec-draft-top-k {top_k} is {steps * top_k}, "
                f"and the draft engine's largest proposal is {proposal}; {remedy}"
            )
        if (speculation.draft_verify_size or 0) > verification:
            raise UsageError(
                f"--spec-draft-verify-size {step}: the engine's largest "
                f"verification is {verification}; raise {option}"
            )
    if speculation.draft_batch_size not in (None, batch_size):
        warnings.append(
            f"the engines' batches differ (-b {batch_size}, --spec-draft-batch-size "
            f"{speculation.draft_batch_size}), so drafting runs with {runtime_batch}"
        )
    step = min(step, verification)
    effective = max(proposal, step) if speculation.has_tree_shape else step
    return Capacity(step, verification, proposal, effective, runtime_batch, warnings)
