"""Opening what a drafter draws on: caches, references, and the ordinary text that we ship."""

import gzip
import json
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cache_formats.cache import open_for
from cache_formats.support.errors import InputError
from cache_formats.support.jit import clock
from cache_formats.tables import Tokens
from lookup_cli.corpus.settings import Input, Reading
from lookup_cli.corpus.tokens.piece_memo import Encoder
from lookup_cli.spec.settings import DraftFiles
from lookup_cli.spec.sources import DraftSources

if TYPE_CHECKING:
    from lookup_cli.llama.tokenizer import Tokenizer

# llama.cpp takes quadratic time over text that it spells in bytes, and a millisecond for each call.
_AT_ONCE = 16
_known: dict[int, Tokens] = {}  # By the vocabulary, which a family of models shares.


def common_tokens(tokenizer: "Tokenizer") -> Tokens:
    if (key := hash(tokenizer.spelling.text.tobytes())) not in _known:
        packed = resources.files(__package__).joinpath("common_text.json.gz").read_bytes()
        answers = [f"{answer}\n".encode() for answer in json.loads(gzip.decompress(packed))]
        parts = (b"".join(answers[at : at + _AT_ONCE]) for at in range(0, len(answers), _AT_ONCE))
        _known[key] = np.concatenate(
            [tokenizer.encode(part, parse_special=False) for part in parts]
        )
    return _known[key]


MAX_REFERENCE_TOKENS = 1 << 23


def open_sources(files: DraftFiles, tokenizer: "Tokenizer | None") -> DraftSources:
    """A dynamic cache that does not exist yet counts as empty."""
    vocabulary = tokenizer.vocabulary if tokenizer and files.has_caches else None
    references = _read_references(files.references, files.reading, tokenizer)
    started = clock()
    sources = DraftSources(has_dynamic=files.dynamic is not None, references=references)
    if tokenizer:
        common = partial(common_tokens, tokenizer)
        sources = replace(sources, common=common, spelling=lambda: tokenizer.spelling)
    if files.static:
        static = open_for(files.static, vocabulary)
        vocabulary = vocabulary or static.vocabulary
        sources = replace(sources, static=static.all_packed())
    if files.dynamic and files.dynamic.exists():
        dynamic = open_for(files.dynamic, vocabulary)
        sources = replace(
            sources,
            dynamic=dynamic.packed,
            dynamic_tables=dynamic.tables,
            learned=dynamic.learned,
        )
    return replace(sources, open_seconds=clock() - started)


def _read_references(
    paths: Collection[Path], reading: Reading, encoder: Encoder | None
) -> tuple[Tokens, ...]:
    if not paths:  # Most runs have none, and start sooner without the readers.
        return ()
    from lookup_cli.corpus.documents import Corpus
    from lookup_cli.corpus.tokens.tokenizing import Reader

    reader, references, total = Reader(encoder), [], 0
    for path in paths:
        for tokens in reader.documents(
            Corpus([Input(path)], reading).passages(reader.vocabulary_size),
            MAX_REFERENCE_TOKENS - total,
        ):
            references.append(tokens)
            total += len(tokens)
            if total > MAX_REFERENCE_TOKENS:
                raise InputError(
                    f"--reference {path}: passes the limit of {MAX_REFERENCE_TOKENS:,} tokens; "
                    "make a static cache of it with `lookup create`"
                )
    return tuple(references)
