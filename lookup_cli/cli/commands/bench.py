from dataclasses import dataclass, replace
from itertools import islice
from typing import Annotated, Any

from cache_formats.support.errors import UsageError
from lookup_cli.base.settings import setting
from lookup_cli.cli.options.common import (
    CorpusOptions,
    InputOptions,
    ModelOptions,
    Printing,
)
from lookup_cli.cli.options.drafting import DraftingOptions
from lookup_cli.cli.parsing import Without
from lookup_cli.cli.report.comparisons import print_bench, print_curve
from lookup_cli.cli.report.progress import showing_progress
from lookup_cli.cli.report.terminal import note, print_json
from lookup_cli.llama.settings import MAX_CONTEXT, Engine, Sampling
from lookup_cli.spec.settings import DraftFiles, ModelledSeconds

_DEFAULT_TOKENS, _DEFAULT_DEPTH = 128, 400


@dataclass(frozen=True, kw_only=True)
class _Greedy(Sampling):
    temperature: float | None = setting("--temp --temperature", "0 is greedy.", 0.0)


def bench(
    *,
    max_tokens: int = setting(
        "-n --predict --n-predict",
        "Most tokens for each prompt.",
        _DEFAULT_TOKENS,
        bounds=(1, MAX_CONTEXT),
    ),
    limit: int | None = setting("--limit", "Use the first N prompts.", bounds=(1, 10**9)),
    chat: bool | None = setting(
        "--chat/--no-chat", "Apply the chat template.", usual="if there is one"
    ),
    peer: bool = setting("--peer/--no-peer", "Time llama-cpp-python's prompt lookup too.", True),
    curve: bool = setting("--curve", "Time steps of each size. It needs no prompts.", False),
    depth: int | None = setting(
        "-d --n-depth", "Tokens before those steps.", usual=_DEFAULT_DEPTH, bounds=(0, MAX_CONTEXT)
    ),
    output: Printing,
    model: ModelOptions,
    source: CorpusOptions,
    caches: DraftFiles,
    drafting: DraftingOptions,
    sampling: _Greedy,
    engine: Annotated[Engine, Without({"Many prompts"})],
    modelled: ModelledSeconds | None,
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
    from lookup_cli.spec.settings import PLAIN, warn_of_unused

    if depth is not None and not curve:
        raise UsageError("-d sets where --curve measures, so it needs --curve")
    has_prompts = not curve or source != InputOptions()
    groups = (caches, drafting, sampling)
    if not has_prompts and (
        (max_tokens, limit, chat) != (_DEFAULT_TOKENS, None, None)
        or any(group != type(group)() for group in groups)
    ):
        note("Without prompts, --curve reads only the model's and the engine's options.")
    speculations = drafting.several() if has_prompts else {}
    corpus = source.corpus(expects_logs=True, is_chat=chat is not False) if has_prompts else None
    files = replace(caches, reading=source.reading())
    request = Request(max_tokens=max_tokens, sampling=Sampling(**sampling.given)).seeded(0)
    warn_of_unused(speculations.values(), files)
    path = model.find_or_default()
    speculations = {
        name: prepared(choice, path, engine, offline=model.offline)
        for name, choice in speculations.items()
    }
    drafting_most = max(speculations.values(), key=lambda it: it.uses_draft_model, default=PLAIN)
    loaded = LoadedModel(path, engine, speculation=drafting_most, modelled=modelled)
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
