from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from lookup_cli.cli.options.common import ModelOptions, Printing
from lookup_cli.cli.parsing import Only
from lookup_cli.cli.report.terminal import print_json, print_table
from lookup_cli.llama.opening import open_tokenizer
from lookup_cli.llama.settings import Engine
from lookup_cli.spec.settings import DRAFT_MODEL, DraftSettings

if TYPE_CHECKING:
    from lookup_cli.llama.heads.facts import HeadFacts
    from lookup_cli.spec.settings import Speculation


def config(
    *,
    source: Annotated[
        str, Argument(metavar="JSON|FILE", help="vLLM, Baseten or Edge-LLM settings.")
    ],
    output: Printing,
    model: ModelOptions,
    draft_model: Annotated[DraftSettings, Only({DRAFT_MODEL})],
    engine: Annotated[Engine, Only({"ctx_size", "batch_size", "kernels"})],
) -> None:
    """Show what another engine's settings mean here.

    With a model, the settings are also checked against that model.

    \b
    Example:
      lookup config '{"method": "ngram", "num_speculative_tokens": 5}'
    """
    from lookup_cli.jobs.configs import combine, load_config, plan_run, step_warnings

    read = load_config(source)
    speculation, path = combine(draft_model.given, read, "auto"), model.find()
    if path:
        open_tokenizer(path)  # A file that is no model is refused, whatever the settings.
    checked, plan = plan_run(speculation, path, engine, offline=model.offline)
    speculation = replace(speculation, spec_type=checked.spec_type)
    head = _head_of(checked, path)
    mode = head.kind.name if head else speculation.method.head
    warnings = [*read.warnings, *plan.warnings, *step_warnings(plan, engine)]
    if speculation.has_draft_model and not speculation.uses_draft_model:
        warnings.append(f"{speculation.spec_type} does not use the draft model")
    if speculation.uses_draft_model and not speculation.has_draft_model and mode != "mtp":
        warnings.append("this method needs a draft model; give -md or -hfd")
    if speculation.is_tree and path:
        from lookup_cli.kv.kinds import may_need_chains

        if may_need_chains(open_tokenizer(path).model):
            warnings.append("this model has a recurrent state, so it may get a chain for a tree")
    facts = {
        "dialect": read.dialect,
        "method": speculation.spec_type,
        "mode": mode,
        "base_output_hidden_dim": head.input_width if head else None,
        "draft_hidden_size": head.width if head else None,
        **asdict(plan),
        "flags": speculation.as_flags(),
        "warnings": warnings,
    }
    if output.as_json:
        print_json(facts)
        return
    rows = [
        ("dialect", read.dialect),
        ("method", speculation.spec_type),
        *([("mode", mode)] if mode else []),
        *(
            [("hidden sizes", f"{head.input_width} from the model, {head.width} in the head")]
            if head
            else []
        ),
        (
            "largest step",
            (
                f"{plan.largest_step} drafted tokens, of "
                f"{plan.largest_verification} that the engine can verify"
            ),
        ),
        ("proposal size", plan.effective_proposal_size),
        ("batch", plan.runtime_batch),
        ("as flags", speculation.as_flags()),
    ]
    print_table([*rows, *(("warning", warning) for warning in warnings)])


def _head_of(speculation: "Speculation", model: Path | None) -> "HeadFacts | None":
    if not (model or speculation.draft_model):  # Then llama.cpp need not load.
        return None
    from lookup_cli.jobs.draft_choice import head_of

    return head_of(speculation, model)
