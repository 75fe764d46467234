"""Opening what a drafter draws on: caches, references, and the ordinary text that we ship."""

import contextlib
import gzip
import json
import logging
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cache_formats.cache import Cache, open_for
from cache_formats.dynamic import add_to_dynamic
from cache_formats.identity import Format, Vocabulary
from cache_formats.learned import Learned
from cache_formats.support.errors import InputError
from cache_formats.support.files import check_writable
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
_log = logging.getLogger("lookup")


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


def for_tokenizer(files: DraftFiles, vocabulary: Vocabulary) -> DraftFiles:
    """Return the caches for one of several models that were given the same ones.

    The first tokenizer to come keeps -lcd, and each other one has a file beside it. llama.cpp's
    format does not record its tokenizer, so there all have.
    """

    def is_of_this(path: Path) -> bool | None:
        own = Cache(path).vocabulary if path.exists() else None
        return own.fingerprint == vocabulary.fingerprint if own else None

    if files.static and is_of_this(files.static) is False:
        _log.info(f"-lcs {files.static}: is for another tokenizer, so this model goes without.")
        files = replace(files, static=None)
    if not (path := files.dynamic):
        return files
    check_writable(path)
    sibling = path.with_stem(f"{path.stem}.{vocabulary.fingerprint[:8]}")
    if Format.for_name(path) is Format.MAPPED and not (path.exists() or sibling.exists()):
        with contextlib.suppress(InputError):  # Another model has claimed it in this moment.
            add_to_dynamic(path, Learned(), vocabulary)
    if is_of_this(path):
        return files
    _log.info(f"-lcd {path}: this tokenizer's history is kept in {sibling.name}.")
    return replace(files, dynamic=sibling)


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
