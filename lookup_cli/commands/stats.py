from typing import Annotated

from typer import Option

from lookup_cli.commands.drafting_options import DraftingOptions, SourceOptions
from lookup_cli.commands.options import CorpusOptions, ModelOptions, OutputOptions
from lookup_cli.jobs.models import open_tokenizer
from lookup_cli.model.settings import MAX_CONTEXT, check_range, round_context
from lookup_cli.report.progress import showing_progress
from lookup_cli.report.replays import print_replay
from lookup_cli.report.terminal import print_json


def stats(
    *,
    ctx_size: Annotated[
        int, Option("-c", "--ctx-size", metavar="N", help="Replay text in chunks of N tokens.")
    ] = 4096,
    drop_last: Annotated[
        bool, Option("--drop-last", help="Leave out the last, partial chunk, as llama.cpp does.")
    ] = False,
    verify_cost: Annotated[
        float, Option("--verify-cost", metavar="C", help="A drafted token's cost, in plain steps.")
    ] = 0.25,
    output: OutputOptions,
    model: ModelOptions,
    source: CorpusOptions,
    caches: SourceOptions,
    drafting: DraftingOptions,
) -> None:
    """Replay a text or a log, and show what drafting would gain. No file is changed.

    \b
    Example:
      lookup stats -hf HuggingFaceTB/SmolLM2-360M-Instruct -f data/replay.txt -lcs corpus.lkc
    """
    from lookup_cli.decoding.replay import linear_cost
    from lookup_cli.jobs.requests import Chunking, Requests
    from lookup_cli.jobs.sources import warn_of_unused
    from lookup_cli.jobs.stats import Replayer

    check_range("-c", ctx_size, 0, MAX_CONTEXT)
    check_range("--verify-cost", verify_cost, 0, 100)
    speculation, corpus = drafting.speculation("ngram-cache"), source.corpus()
    warn_of_unused(speculation, caches.sources())
    tokenizer = open_tokenizer(model_path) if (model_path := model.find()) else None
    size = ctx_size or (tokenizer.model.trained_context if tokenizer else 0) or 4096
    requests = Requests(corpus, tokenizer, Chunking(round_context(size), drop_last))
    replayer = Replayer(
        caches.sources(), tokenizer.vocabulary if tokenizer else None, linear_cost(verify_cost)
    )
    with showing_progress() as progress:
        progress.begin("Replaying", corpus.size)
        result = replayer.run(speculation, requests.read(progress)).as_json()
    if output.as_json:
        print_json(result)
    else:
        print_replay(result, f"--verify-cost {verify_cost:g}")
