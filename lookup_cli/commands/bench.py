from itertools import islice
from typing import Annotated

from typer import Option

from lookup_cli.commands.drafting_options import DraftingOptions, SourceOptions
from lookup_cli.commands.engine_options import EngineOptions, GreedySamplingOptions
from lookup_cli.commands.options import CorpusOptions, ModelOptions, OutputOptions
from lookup_cli.model.settings import MAX_CONTEXT, check_range
from lookup_cli.report.benches import print_bench
from lookup_cli.report.progress import showing_progress
from lookup_cli.report.terminal import print_json


def bench(
    *,
    max_tokens: Annotated[
        int,
        Option("-n", "--predict", "--n-predict", metavar="N", help="Most tokens for each prompt."),
    ] = 128,
    limit: Annotated[
        int | None, Option("--limit", metavar="N", help="Use the first N prompts.")
    ] = None,
    chat: Annotated[
        bool | None,
        Option("--chat/--no-chat", help="Apply the chat template. [default: if there is one]"),
    ] = None,
    peer: Annotated[
        bool, Option("--peer/--no-peer", help="Time llama-cpp-python's prompt lookup too.")
    ] = True,
    output: OutputOptions,
    model: ModelOptions,
    source: CorpusOptions,
    caches: SourceOptions,
    drafting: DraftingOptions,
    sampling: GreedySamplingOptions,
    engine: EngineOptions,
) -> None:
    """Time each way to draft beside plain decoding, live. No cache is changed.

    Each line of the file is a prompt. --spec-type takes a list with commas here.

    \b
    Example:
      lookup bench -f data/log.jsonl --limit 4 -n 64
    """
    from lookup_cli.jobs.bench import Bench, read_prompts
    from lookup_cli.jobs.configs import prepared
    from lookup_cli.jobs.loaded_model import Ask, LoadedModel
    from lookup_cli.jobs.sources import warn_of_unused

    check_range("-n", max_tokens, 1, MAX_CONTEXT)
    check_range("--limit", 1 if limit is None else limit, 1, 10**9)
    speculations = drafting.several()
    corpus = source.corpus()
    sources = caches.sources(source.reading())
    ask = Ask(max_tokens=max_tokens, sampling=sampling.sampling()).seeded(0)
    warn_of_unused(speculations.values(), sources)
    settings = engine.engine()
    path = model.find_or_default()
    speculations = {
        name: prepared(choice, path, settings, offline=model.offline)
        for name, choice in speculations.items()
    }
    loaded = LoadedModel(path, settings)
    chat = loaded.tokenizer.model.has_chat_template if chat is None else chat
    prompts = list(islice(read_prompts(corpus, loaded, chat=chat), limit))
    with showing_progress() as progress:
        result = Bench(loaded, sources, ask).run(prompts, speculations, peer, progress)
    if output.as_json:
        print_json(result)
    else:
        print_bench(result)
