from itertools import islice
from typing import Annotated, Any

from typer import Option

from cache_formats.support.errors import UsageError
from lookup_cli.cli.options.common import CorpusOptions, ModelOptions, OutputOptions
from lookup_cli.cli.options.drafting import DraftFileOptions, DraftingOptions
from lookup_cli.cli.options.engine import EngineOptions, GreedySamplingOptions
from lookup_cli.cli.report.comparisons import print_bench, print_curve
from lookup_cli.cli.report.progress import showing_progress
from lookup_cli.cli.report.terminal import note, print_json
from lookup_cli.llama.settings import MAX_CONTEXT, check_range

_DEFAULT_TOKENS, _DEFAULT_DEPTH = 128, 400


def bench(
    *,
    max_tokens: Annotated[
        int,
        Option("-n", "--predict", "--n-predict", metavar="N", help="Most tokens for each prompt."),
    ] = _DEFAULT_TOKENS,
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
    curve: Annotated[
        bool, Option("--curve", help="Time steps of each size. It needs no prompts.")
    ] = False,
    depth: Annotated[
        int | None,
        Option("-d", "--n-depth", metavar="N", help="Tokens before those steps. [default: 400]"),
    ] = None,
    output: OutputOptions,
    model: ModelOptions,
    source: CorpusOptions,
    caches: DraftFileOptions,
    drafting: DraftingOptions,
    sampling: GreedySamplingOptions,
    engine: EngineOptions,
) -> None:
    """Time each way to draft beside plain decoding, live. No cache is changed.

    Each line of the file is a prompt. --spec-type takes a list with commas here.

    \b
    Example:
      lookup bench -f data/log.jsonl --limit 4 -n 64
      lookup bench --curve
    """
    from lookup_cli.engine.loaded_model import LoadedModel
    from lookup_cli.engine.request import Request
    from lookup_cli.jobs.bench import Bench, read_prompts, step_costs
    from lookup_cli.jobs.configs import prepared
    from lookup_cli.spec.draft_files import warn_of_unused

    check_range("-n", max_tokens, 1, MAX_CONTEXT)
    check_range("--limit", 1 if limit is None else limit, 1, 10**9)
    check_range("-d", depth or 0, 0, MAX_CONTEXT)
    if depth is not None and not curve:
        raise UsageError("-d sets where --curve measures, so it needs --curve")
    has_prompts = not curve or source != CorpusOptions()
    groups = (caches, drafting, sampling)
    if not has_prompts and (
        (max_tokens, limit, chat) != (_DEFAULT_TOKENS, None, None)
        or any(group != type(group)() for group in groups)
    ):
        note("Without prompts, --curve reads only the model's and the engine's options.")
    speculations = drafting.several() if has_prompts else {}
    corpus = source.corpus(expects_logs=True, is_chat=chat is not False) if has_prompts else None
    files = caches.files(source.reading())
    request = Request(max_tokens=max_tokens, sampling=sampling.sampling()).seeded(0)
    warn_of_unused(speculations.values(), files)
    settings = engine.engine()
    path = model.find_or_default()
    speculations = {
        name: prepared(choice, path, settings, offline=model.offline)
        for name, choice in speculations.items()
    }
    loaded = LoadedModel(path, settings)
    backend = loaded.gguf.backend
    result: dict[str, Any] = {"kernels": backend.name, "packing": backend.packing}
    with showing_progress() as progress:
        if corpus:
            chat = loaded.tokenizer.model.has_chat_template if chat is None else chat
            prompts = list(islice(read_prompts(corpus, loaded, chat=chat), limit))
            corpus.omissions.report()
            result |= Bench(loaded, files, request).run(prompts, speculations, peer, progress)
        if curve:
            result["curve"] = step_costs(
                loaded, _DEFAULT_DEPTH if depth is None else depth, progress
            )
    if output.as_json:
        print_json(result)
        return
    if corpus:
        print_bench(result)
    if corpus and curve:
        print()
    if curve:
        print_curve(result["curve"], result["kernels"], result["packing"])
