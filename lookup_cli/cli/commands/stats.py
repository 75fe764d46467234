import shlex
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from cache_formats.support.errors import UsageError
from lookup_cli.base.settings import check_range, setting
from lookup_cli.cli.options.common import (
    InputOptions,
    ModelOptions,
    OutputOptions,
    Threads,
)
from lookup_cli.cli.options.drafting import DraftingOptions
from lookup_cli.cli.report.comparisons import (
    print_brought,
    print_comparison,
    print_replay,
    print_rows,
)
from lookup_cli.cli.report.progress import showing_progress
from lookup_cli.cli.report.terminal import note, print_json, printable
from lookup_cli.llama.opening import open_tokenizer
from lookup_cli.llama.settings import MAX_CONTEXT, Engine, round_context
from lookup_cli.spec.settings import DraftFiles, ModelledSeconds, Speculation

MEASURED, DEFAULT_COST = "measured", "0.25"
_NEW_CACHE = "chats.lkc"
_LEFT_OUT = (
    "A replay leaves out the model's logits, draft models, predictions and schemas, and learns "
    "from all requests, as a server does only with -lcd. It drafts as --verify-cost says."
)
_FLATTERED = (
    "The caches seem to hold these very answers, so only the figures without them are fair. "
    "To see what a cache adds, give --hold-out in place of -lcs, or replay other chats."
)
_WITHOUT_PROMPTS = (
    "Answers were replayed without their prompts, which drafts copy from, so the real gain is "
    "likely higher. Replay a log that has both, such as one from `lookup serve --log-requests`."
)


def stats(
    *,
    ctx_size: int = setting(
        "-c --ctx-size", "Replay text in chunks of N tokens.", 4096, bounds=(0, MAX_CONTEXT)
    ),
    drop_last: bool = setting(
        "--drop-last", "Leave out the last, partial chunk, as llama.cpp does.", False
    ),
    verify_cost: str = setting(
        "--verify-cost",
        "A drafted token's cost in plain steps (a GPU's is about 0.02), or `measured`.",
        DEFAULT_COST,
        metavar="C",
    ),
    hold_out: bool = setting(
        "--hold-out",
        "Show what a cache of such text adds: count four fifths of it, and replay the rest.",
        False,
    ),
    compare: bool = setting(
        "--compare", "Set the n-gram drafters side by side, each at its best length.", False
    ),
    plot: Path | None = setting("--plot", "Draw acceptance and speed-up against draft length."),
    counting: Threads,
    output: OutputOptions,
    model: ModelOptions,
    source: InputOptions,
    caches: DraftFiles,
    drafting: DraftingOptions,
    modelled: ModelledSeconds | None,
) -> None:
    """Replay a text or a log, and show what drafting would gain. No file is changed.

    The first lines, and the JSON, are for llama.cpp's rules or for --spec-type. Without that flag,
    a table then sets `auto` beside them, with and without the caches.

    \b
    Example:
      lookup stats -hf HuggingFaceTB/SmolLM2-360M-Instruct -f data/log.jsonl --compare
    """
    from lookup_cli.cli.report.comparisons import check_plot_name, plot_lengths
    from lookup_cli.jobs.held_out import count_the_first
    from lookup_cli.jobs.recordings import Chunking, Recordings
    from lookup_cli.jobs.stats import Replayer, advise, step_costs
    from lookup_cli.overwrites import PLOT, check_output
    from lookup_cli.spec.loop import ratio
    from lookup_cli.spec.replay import Recording
    from lookup_cli.spec.settings import warn_of_unused

    cost, threads = _parse_cost(verify_cost), counting.threads
    if plot:
        check_plot_name(plot)
    elif output.force:
        raise UsageError("--force lets --plot replace a file, so it needs --plot")
    if threads is not None and cost is not None:
        note(f"-t: no effect on `lookup stats` without --verify-cost {MEASURED}.")
    if hold_out and caches.static:
        raise UsageError("--hold-out makes its own cache, so it cannot go with -lcs")
    speculations = drafting.several() if compare else drafting.one("ngram-cache")
    for name, choice in list(speculations.items()):
        if choice.needs_live_model:
            refusal = (
                f"{name}: needs a model that runs, so it cannot replay; time it with `lookup bench`"
            )
            del speculations[name]
            if not speculations:
                raise UsageError(refusal)
            note(f"{refusal}.")
    if hold_out and not any(it.uses("static_cache") for it in speculations.values()):
        raise UsageError("--hold-out: the chosen way to draft reads no cache")
    corpus = source.corpus(expects_logs=True)
    files = replace(caches, reading=source.reading())
    if plot:
        others = [model.model, files.static, files.dynamic, *files.references]
        check_output(plot, PLOT, [*corpus.paths, *others], force=output.force)
    is_open = not (compare or drafting.spec_type or drafting.configs or output.as_json)
    shows_auto = is_open and "ngram-cache" in speculations
    warn_of_unused([*speculations.values(), *[Speculation()] * shows_auto], files)
    tokenizer = open_tokenizer(model_path) if (model_path := model.find()) else None
    size = ctx_size or (tokenizer.model.trained_context if tokenizer else 0) or 4096
    recordings = Recordings(corpus, tokenizer, Chunking(round_context(size), drop_last))
    costs = step_costs(cost, model_path, Engine(threads=threads), modelled)

    cost_name = f"--verify-cost {verify_cost}"
    with showing_progress() as progress:
        stream: Iterable[Recording] = recordings.read(progress)
        if hold_out:
            progress.begin("Counting", corpus.size)
            with tempfile.TemporaryDirectory() as folder:  # An open cache outlives its file.
                files = replace(files, static=Path(folder, _NEW_CACHE))
                stream = later = count_the_first(list(stream), Path(folder, _NEW_CACHE))
                replayer = Replayer(files, tokenizer, costs)
        else:
            replayer = Replayer(files, tokenizer, costs)
            progress.begin("Replaying", corpus.size)
            stream = replayer.overlap.watch(stream)
        held = list(stream) if compare or plot else None
        if compare and held:
            result = replayer.compare(speculations, held, progress)
        elif shows_auto:
            rows = replayer.beside_auto(speculations["ngram-cache"], held or stream)
            result = rows[0]
        else:
            (speculation,) = speculations.values()
            result = replayer.run(speculation, held or stream)
        if plot and held:
            plot_lengths(plot, replayer.sweep(speculations, held, progress), cost_name)
    num_requests = len(later) if hold_out else recordings.count
    result |= {"n_requests": num_requests, "n_skipped": corpus.omissions.num_records}
    is_flattered = replayer.overlap.is_suspect
    if output.as_json:
        print_json(result)
    elif compare:
        print_comparison(result, cost_name)
    elif shows_auto:
        note("By llama.cpp's rules:")
        print_replay(result, cost_name)
        print()
        rows.sort(key=lambda row: (-row["modelled_speedup"], row["has_files"]))
        print_rows(rows)
        if not is_flattered and (bare := files.baseline_for({"auto": Speculation()})):
            print_brought(bare.brought({row["name"]: row for row in rows}, "modelled_speedup"))
    else:
        print_replay(result, cost_name)
    if is_flattered:
        sys.stdout.flush()
        note(_FLATTERED)
    if output.as_json:
        return
    if (live := ratio(recordings.live["n_predict"], recordings.live["n_steps"])) and not hold_out:
        print(f"\nLive, these answers took {live:.3f} tokens a step. {_LEFT_OUT}")
    if not (compare or shows_auto):
        return
    if verify_cost == DEFAULT_COST:
        note(f"For this machine's own figure, add --verify-cost {MEASURED}, with your model.")
    fair = best = rows[0] if shows_auto else result
    if is_flattered and shows_auto:
        fair = next(row for row in rows if not row["has_files"])
    elif is_flattered and result["brought"]:
        fair = result["compare"][-1]
    print(f"\n{printable(_WITHOUT_PROMPTS if recordings.lacks_prompts else advise(fair))}")
    if shows_auto:
        if hold_out and best["has_files"]:
            print(f"Make that cache with `lookup create -lcs {_NEW_CACHE}`, from the same files.")
            files = replace(files, static=Path(_NEW_CACHE))
        print(f"\n{printable(_command_for(best, model, files))}")


def _command_for(row: dict[str, Any], model: ModelOptions, files: DraftFiles) -> str:
    """A dynamic cache stays in any case, since it gains as it grows."""
    words = {"-hf": model.hf_repo, "-hff": model.hf_file, "-m": model.model, "-lcd": files.dynamic}
    words["-lcs"] = files.static if row["has_files"] else None
    given = [*words.items(), *(("--reference", it) for it in files.references if row["has_files"])]
    flags = shlex.join(str(word) for pair in given if pair[1] for word in pair)
    way = "" if row["spec_type"] == "auto" else row["flags"]
    return " ".join(filter(None, ["lookup serve", flags, way]))


def _parse_cost(text: str) -> float | None:
    if text == MEASURED:
        return None
    try:
        cost = float(text)
    except ValueError:
        raise UsageError(f"--verify-cost: {text!r} is neither a number nor {MEASURED!r}") from None
    check_range("--verify-cost", cost, 0, 100)
    return cost
