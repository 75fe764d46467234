"""The public Python API. Everything else in `lookup_cli` and `cache_formats` is internal.

model = Model.from_hub("HuggingFaceTB/SmolLM2-360M-Instruct")
with model.session() as session:
    for chunk in session.generate([{"role": "user", "content": "Hello"}]):
        print(chunk.text, end="")
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np

from cache_formats import cache as _cache
from cache_formats import merge as _merge
from cache_formats.cache import CacheSummary
from cache_formats.errors import InputError, UsageError
from cache_formats.identity import Format
from cache_formats.tables import Tokens
from lookup_cli.corpus.documents import Corpus
from lookup_cli.corpus.settings import Input, Reading
from lookup_cli.corpus.token_files import checked_ids
from lookup_cli.drafting.settings import Speculation
from lookup_cli.jobs import create as _create
from lookup_cli.jobs import session as _session
from lookup_cli.jobs.adapter import LlamaDrafter
from lookup_cli.jobs.budget import DEFAULT_MEMORY, Budget
from lookup_cli.jobs.configs import prepared
from lookup_cli.jobs.generation import Chunk
from lookup_cli.jobs.loaded_model import Ask, LoadedModel
from lookup_cli.jobs.sources import PathLike as _PathLike
from lookup_cli.jobs.sources import Sources, warn_of_unused
from lookup_cli.model.hub import fetch_model
from lookup_cli.model.settings import Engine, Sampling
from lookup_cli.model.structure import Grammar, Schema, Structure, Tools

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


class Model:
    """A GGUF model. It runs one generation at a time, and is not for several threads at once."""

    def __init__(self, path: _PathLike, *, engine: Engine | None = None) -> None:
        self.path = Path(path)
        self._loaded = LoadedModel(self.path, engine or Engine())

    @classmethod
    def from_hub(
        cls,
        repo: str,
        *,
        file: str | None = None,
        offline: bool = False,
        engine: Engine | None = None,
    ) -> Self:
        """`repo` is "USER/MODEL" or "USER/MODEL:QUANT", as for `-hf`."""
        return cls(fetch_model(repo, file, offline=offline), engine=engine)

    def tokenize(self, text: str) -> list[int]:
        """Tokenize a raw prompt: with BOS where the model wants it, and special tokens parsed."""
        return self._loaded.tokenizer.encode_whole(text.encode(errors="replace")).tolist()

    def detokenize(self, tokens: Sequence[int]) -> str:
        return self._loaded.tokenizer.decode(tokens)

    def session(
        self,
        speculation: Speculation | None = None,
        *,
        static: _PathLike | None = None,
        dynamic: _PathLike | None = None,
        references: Sequence[_PathLike] = (),
    ) -> "Session":
        sources = Sources.of(static, dynamic, references)
        speculation = prepared(speculation or Speculation(), self.path, self._loaded.engine)
        warn_of_unused([speculation], sources)
        return Session(_session.Session(self._loaded, speculation, sources))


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
    ) -> "Generation":
        """Continue text or token ids, or answer a list of chat messages."""
        structures: list[Structure] = []
        structures += [Grammar(grammar, "grammar")] if grammar is not None else []
        structures += [Schema(json_schema, "json_schema")] if json_schema is not None else []
        structures += [Tools.parse(tools, tool_choice, "tools")] if tools is not None else []
        if len(structures) > 1 or (tools is None and tool_choice != "auto"):
            raise UsageError("give one of grammar, json_schema and tools; tool_choice needs tools")
        ask = Ask(
            max_tokens=max_tokens,
            sampling=sampling or Sampling(),
            stop=[stop] if isinstance(stop, str) else stop,
            structure=next(iter(structures), None),
        )
        return Generation(self._inner.generate(self._tokens_of(prompt, ask), ask))

    def save(self) -> None:
        """Add the requests so far to the dynamic cache. Leaving a `with` block does it too."""
        self._inner.save()

    def _tokens_of(self, prompt: Any, ask: Ask) -> Tokens:
        model = self._inner.model
        tools = ask.offered_tools
        if len(prompt) and isinstance(prompt[0], Mapping):
            return model.template.encode(prompt, tools)
        if tools is not None:
            raise UsageError("tools: need a list of chat messages as the prompt")
        if isinstance(prompt, str):
            return model.tokenizer.encode_whole(prompt.encode(errors="replace"))
        return checked_ids(np.array(prompt, np.int64), model.tokenizer.size, "prompt")


class Generation:
    """An answer under way. Iterating streams it, and may stop at any point."""

    def __init__(self, _inner: _session.Generation) -> None:
        self._inner = _inner

    def __iter__(self) -> Iterator[Chunk]:
        return iter(self._inner)

    def result(self) -> dict[str, Any]:
        """Run to the end, and return what `lookup generate --json` prints."""
        return self._inner.finish().as_json()


class Cache:
    """An open cache of either format."""

    def __init__(self, path: _PathLike) -> None:
        self._inner = _cache.Cache(Path(path))
        self._packed = self._inner.all_packed()

    def summary(self) -> CacheSummary:
        return self._inner.summary()

    def followers(self, key: Sequence[int]) -> dict[int, int]:
        """Return how often each token followed exactly this key."""
        return self._packed.followers(checked_ids(np.array(key, np.int64), None, "key"))


def create_cache(
    files: Sequence[_PathLike],
    output: _PathLike,
    *,
    model: _PathLike | None = None,
    min_count: int = 1,
    ngram_max: int = 2,
    memory: str | int = DEFAULT_MEMORY,
    threads: int | None = None,
) -> CacheSummary:
    """Count files and folders as `lookup create` does. Token files need no `model`."""
    corpus = Corpus([Input(path) for path in _paths(files)], Reading())
    counting = _create.Counting(min_count=min_count, ngram_max=ngram_max, threads=threads)
    return _create.create_cache(
        corpus, Path(output), Path(model) if model else None, counting, Budget.parse(memory)
    )[0]


def merge_caches(
    inputs: Sequence[_PathLike], output: _PathLike, *, memory: str | int = DEFAULT_MEMORY
) -> CacheSummary:
    """Add caches together as `lookup merge` does."""
    path, in_bytes = Path(output), Budget.parse(memory).memory
    return _merge.merge_caches(
        _paths(inputs),
        path,
        Format.for_name(path),
        vocabulary=None,
        memory_bytes=in_bytes,
        scratch=None,
    )


def _paths(names: Sequence[_PathLike]) -> list[Path]:
    if isinstance(names, str | os.PathLike) or not names:
        raise UsageError(f"expected a list of one or more files, not {names!r}")
    return [Path(name) for name in names]
