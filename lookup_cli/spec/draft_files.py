"""Opening what a drafter draws on: caches, references, and the ordinary text that we ship."""

import gzip
import json
import logging
import weakref
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cache_formats.cache import open_for
from cache_formats.support.errors import InputError
from cache_formats.support.jit import clock
from cache_formats.tables import Tokens
from lookup_cli.corpus.settings import Input, Reading
from lookup_cli.corpus.tokens.piece_memo import Encoder
from lookup_cli.spec.settings import Speculation, flag_of
from lookup_cli.spec.sources import Knowledge

if TYPE_CHECKING:
    from lookup_cli.llama.tokenizer import Tokenizer

# llama.cpp takes quadratic time over text that it spells in bytes, and a millisecond for each call.
_AT_ONCE = 16
_known: "weakref.WeakKeyDictionary[Tokenizer, Tokens]" = weakref.WeakKeyDictionary()


def common_tokens(tokenizer: "Tokenizer") -> Tokens:
    if tokenizer not in _known:
        packed = resources.files(__package__).joinpath("common_text.json.gz").read_bytes()
        answers = [f"{answer}\n".encode() for answer in json.loads(gzip.decompress(packed))]
        parts = (b"".join(answers[at : at + _AT_ONCE]) for at in range(0, len(answers), _AT_ONCE))
        _known[tokenizer] = np.concatenate(
            [tokenizer.encode(part, parse_special=False) for part in parts]
        )
    return _known[tokenizer]


MAX_REFERENCE_TOKENS = 1 << 23


class Baseline(NamedTuple):
    """A row of a comparison, to be run once more without the caches and references."""

    of: str
    flags: list[str]

    @property
    def name(self) -> str:
        return f"{self.of}, without {' and '.join(self.flags)}"

    def brought(self, rows: Mapping[str, Mapping[str, Any]], key: str) -> dict[str, Any]:
        with_them, without = rows[self.of][key], rows[self.name][key]
        return {"name": self.of, "flags": self.flags, "with": with_them, "without": without}


@dataclass(frozen=True)
class DraftFiles:
    static: Path | None = None
    dynamic: Path | None = None
    references: tuple[Path, ...] = ()
    reading: Reading = Reading()  # Of the references.

    @property
    def has_caches(self) -> bool:
        return bool(self.static or self.dynamic)

    def baseline_for(self, speculations: Mapping[str, Speculation]) -> Baseline | None:
        """Choose the first way to draft that uses any of these, to run once more without them."""
        for name, choice in speculations.items():
            used = {
                "-lcs": self.static and choice.uses("static_cache"),
                "-lcd": self.dynamic and choice.uses("static_cache"),  # Caches are read alike.
                "--reference": self.references and choice.uses("reference"),
            }
            if flags := [flag for flag, is_used in used.items() if is_used]:
                return Baseline(name, flags)
        return None


def open_knowledge(files: DraftFiles, tokenizer: "Tokenizer | None") -> Knowledge:
    """A dynamic cache that does not exist yet counts as empty."""
    vocabulary = tokenizer.vocabulary if tokenizer and files.has_caches else None
    references = _read_references(files.references, files.reading, tokenizer)
    started = clock()
    knowledge = Knowledge(has_dynamic=files.dynamic is not None, references=references)
    if tokenizer:
        common = partial(common_tokens, tokenizer)
        knowledge = replace(knowledge, common=common, spelling=lambda: tokenizer.spelling)
    if files.static:
        static = open_for(files.static, vocabulary)
        vocabulary = vocabulary or static.vocabulary
        knowledge = replace(knowledge, static=static.all_packed())
    if files.dynamic and files.dynamic.exists():
        dynamic = open_for(files.dynamic, vocabulary)
        knowledge = replace(
            knowledge,
            dynamic=dynamic.packed,
            dynamic_tables=dynamic.tables,
            learned=dynamic.learned,
        )
    return replace(knowledge, open_seconds=clock() - started)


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


def warn_of_unused(speculations: Collection[Speculation], files: DraftFiles) -> None:
    """Name the options that none of the chosen methods reads.

    They are no error, since users compare by "the same run with --spec-type none".
    """
    given = {name: flag_of(name) for choice in speculations for name in choice.given()}
    given |= {"static_cache": "-lcs"} if files.static else {}
    given |= {"reference": "--reference"} if files.references else {}
    if unused := [
        flag
        for name, flag in given.items()
        if not any(choice.uses(name) for choice in speculations)
    ]:
        names = ",".join(dict.fromkeys(choice.spec_type for choice in speculations))
        logging.getLogger("lookup").warning(
            f"--spec-type {names} does not use {', '.join(unused)}."
        )
