"""The public Python API. Everything else in `lookup_cli` and `cache_formats` is internal.

model = Model.from_hub("HuggingFaceTB/SmolLM2-360M-Instruct")
with model.session() as session:
    for chunk in session.generate([{"role": "user", "content": "Hello"}]):
        print(chunk.text, end="")
"""

import itertools
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, NamedTuple, Self

from cache_formats import cache as _cache
from cache_formats import merge as _merge
from cache_formats.cache import CacheSummary
from cache_formats.identity import Format
from cache_formats.support.errors import InputError, UsageError
from lookup_cli.base.settings import check_range, whole_number
from lookup_cli.chat.parsing.splitting import Splitter
from lookup_cli.chat.templates.jinja import TemplateSource
from lookup_cli.corpus.documents import Corpus
from lookup_cli.corpus.logs.shapes import ShapeReader
from lookup_cli.corpus.settings import Input, Reading
from lookup_cli.engine import generation as _generation
from lookup_cli.engine import session as _session
from lookup_cli.engine.events import Token
from lookup_cli.engine.loaded_model import LoadedModel
from lookup_cli.engine.prompts import token_ids
from lookup_cli.engine.request import Prompt
from lookup_cli.engine.request_fields import of_kind, parse_request
from lookup_cli.jobs import create as _create
from lookup_cli.jobs.adapter import (
    LlamaDrafter,
    as_path,
    as_paths,
    draft_files,
    messages,
    record_from,
)
from lookup_cli.jobs.adapter import PathLike as _PathLike
from lookup_cli.jobs.configs import prepared
from lookup_cli.jobs.settings import Budget, Counting
from lookup_cli.llama.settings import MAX_PARALLEL, Engine, Sampling
from lookup_cli.models.hub import fetch_model
from lookup_cli.overwrites import CACHE, check_output
from lookup_cli.spec.settings import Speculation, warn_of_unused

__all__ = [
    "Cache",
    "CacheSummary",
    "Chunk",
    "Engine",
    "Generation",
    "InputError",
    "LlamaDrafter",
    "Model",
    "Sampling",
    "Session",
    "Speculation",
    "UsageError",
    "create_cache",
    "merge_caches",
]

_Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]


class Chunk(NamedTuple):
    """One token of an answer."""

    text: str  # Empty while a character is incomplete, or a stop string may be starting.
    token: int
    source: str | None  # Where the token was drafted from. None if the model produced it alone.


class Model:
    """A GGUF model. It and its sessions are safe in threads, whose answers then share steps."""

    def __init__(
        self, path: _PathLike, *, engine: Engine | None = None, chat_template: str | None = None
    ) -> None:
        """`chat_template` is Jinja source, to use in place of the model's own."""
        self.path, source = as_path("path", path), None
        if chat_template is not None:
            source = TemplateSource(of_kind("chat_template", chat_template, str), "chat_template")
        self._loaded = LoadedModel(self.path, of_kind("engine", engine or Engine(), Engine), source)

    @classmethod
    def from_hub(
        cls,
        repo: str,
        *,
        file: str | None = None,
        offline: bool = False,
        engine: Engine | None = None,
        chat_template: str | None = None,
    ) -> Self:
        """`repo` is "USER/MODEL" or "USER/MODEL:QUANT", as for `-hf`."""
        return cls(
            fetch_model(repo, file, offline=offline), engine=engine, chat_template=chat_template
        )

    def tokenize(self, text: str) -> list[int]:
        """Tokenize a raw prompt: with BOS where the model wants it, and special tokens parsed."""
        return self._loaded.tokenizer.encode_whole(
            of_kind("text", text, str).encode(errors="replace")
        ).tolist()

    def detokenize(self, tokens: Sequence[int]) -> str:
        return self._loaded.tokenizer.decode(
            token_ids("tokens", tokens, self._loaded.tokenizer.size)
        )

    def session(
        self,
        speculation: Speculation | None = None,
        *,
        static: _PathLike | None = None,
        dynamic: _PathLike | None = None,
        references: _PathLike | Sequence[_PathLike] = (),
    ) -> "Session":
        files = draft_files(static, dynamic, references)
        speculation = prepared(
            of_kind("speculation", speculation or Speculation(), Speculation),
            self.path,
            self._loaded.engine,
        )
        warn_of_unused([speculation], files)
        return Session(_session.Session(self._loaded, speculation, files))


class Session:
    """A drafter that learns from one request to the next. `Model.session` makes one."""

    def __init__(self, _inner: _session.Session) -> None:
        self._inner = _inner

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self.save()

    def generate(
        self,
        prompt: _Prompt,
        *,
        max_tokens: int = -1,
        sampling: Sampling | None = None,
        stop: Sequence[str] = (),
        grammar: str | None = None,
        json_schema: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str = "auto",
        reasoning: str = "auto",
        reasoning_budget: int = -1,
    ) -> "Generation":
        """Continue text or token ids, or answer a list of chat messages."""
        fields = _request_fields(locals())
        fields["prompt"] = self._prompt(prompt, has_tools=tools is not None)
        return Generation(self._inner.generate(parse_request(fields)))

    def generate_many(
        self,
        requests: Iterable[_Prompt | Mapping[str, Any]],
        *,
        parallel: int | None = None,
        max_tokens: int = -1,
        sampling: Sampling | None = None,
        stop: Sequence[str] = (),
        grammar: str | None = None,
        json_schema: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str = "auto",
        reasoning: str = "auto",
        reasoning_budget: int = -1,
    ) -> Iterator[dict[str, Any]]:
        """Yield what `lookup generate --batch` prints. A request is a prompt, or a record."""
        defaults = parse_request(_request_fields(locals()))
        if parallel is not None:
            check_range("parallel", parallel := whole_number("parallel", parallel), 1, MAX_PARALLEL)
            if parallel > (most := self._inner.model.engine.max_parallel):
                logging.getLogger("lookup").warning(
                    f"parallel: {most} run at once; Engine(parallel={parallel}) allows more."
                )
        if isinstance(requests, str | Mapping) or not isinstance(requests, Iterable):
            raise UsageError("requests: is not a list of prompts or records")
        from lookup_cli.jobs.batch import Batch, tasks_of  # The APIs' types take a while to import.

        shapes = ShapeReader(Reading(), self._inner.model.tokenizer.size, Counter())
        batch = Batch(self._inner, shapes, defaults, parallel)
        tasks = tasks_of(map(record_from, itertools.count(1), requests))
        return (result for _, result in batch.run(tasks))

    def save(self) -> None:
        """Add the requests so far to the dynamic cache. Leaving a `with` block does it too."""
        self._inner.save()

    def _prompt(self, prompt: Any, *, has_tools: bool) -> Prompt | str:
        if isinstance(prompt, Sequence) and any(isinstance(item, Mapping) for item in prompt):
            return messages("prompt", prompt)
        if has_tools:
            raise UsageError("tools: need a list of chat messages as the prompt")
        if isinstance(prompt, str):
            return prompt
        return token_ids("prompt", prompt, self._inner.model.tokenizer.size)


def _request_fields(arguments: dict[str, Any]) -> dict[str, Any]:
    """The keyword arguments of `Session.generate` are named as the request's fields are."""
    return {name: arguments[name] for name in Session.generate.__kwdefaults__ or ()}


class Generation:
    """An answer under way. Iterating streams it, and may stop at any point."""

    def __init__(self, _inner: _generation.Generation) -> None:
        self._inner, self._chunks = _inner, _chunks_of(_inner)

    def __iter__(self) -> Iterator[Chunk]:
        return self._chunks

    def pieces(self) -> Iterator[tuple[str, str]]:
        """Stream it as (kind, text) instead, where a kind is "reasoning", "content" or "call"."""
        splitter = Splitter(self._inner.answer.form)
        for chunk in self._chunks:
            yield from splitter.push(chunk.text)
        yield from splitter.finish()

    def result(self) -> dict[str, Any]:
        """Run to the end, and return what `lookup generate --json` prints."""
        return self._inner.finish().as_json()


def _chunks_of(generation: _generation.Generation) -> Iterator[Chunk]:
    """Closing or dropping the iterator aborts the request."""
    try:
        for event in generation:
            if isinstance(event, Token):
                yield Chunk(event.text, event.id, event.source)
    finally:
        generation.abort()


class Cache:
    """An open cache of either format."""

    def __init__(self, path: _PathLike) -> None:
        self._inner = _cache.Cache(Path(path))
        self._packed = self._inner.all_packed()

    def summary(self) -> CacheSummary:
        return self._inner.summary()

    def followers(self, key: Sequence[int]) -> dict[int, int]:
        """Return how often each token followed exactly this key."""
        return self._packed.followers(token_ids("key", key, None))


def create_cache(
    files: Sequence[_PathLike],
    output: _PathLike,
    *,
    model: _PathLike | None = None,
    min_count: int = 1,
    ngram_max: int = 2,
    memory: str | int = Budget.memory,
    threads: int | None = None,
    force: bool = False,
) -> CacheSummary:
    """Count files and folders as `lookup create` does. Token files need no `model`."""
    corpus = Corpus([Input(path) for path in _paths("files", files)], Reading())
    counting = Counting(min_count=min_count, ngram_max=ngram_max, threads=threads)
    model_path = as_path("model", model) if model else None
    target = _create.output_for(as_path("output", output), corpus, model_path, force=force)
    return _create.create_cache(corpus, target, model_path, counting, Budget(memory))[0]


def merge_caches(
    inputs: Sequence[_PathLike],
    output: _PathLike,
    *,
    memory: str | int = Budget.memory,
    force: bool = False,
) -> CacheSummary:
    """Add caches together as `lookup merge` does."""
    paths, in_bytes = _paths("inputs", inputs), Budget(memory).num_bytes
    target = check_output(as_path("output", output), CACHE, [], merged=paths, force=force)
    return _merge.merge_caches(
        paths,
        target.path,
        Format.for_name(target.path),
        vocabulary=None,
        memory_bytes=in_bytes,
        scratch=None,
        backup=target.backup,
    )


def _paths(argument: str, names: Sequence[_PathLike]) -> list[Path]:
    if not (paths := as_paths(argument, names)):
        raise UsageError(f"{argument}: expected a list of one or more files, not {names!r}")
    return paths
