"""Cutting text and tokenizing its pieces once must give llama_tokenize's tokens."""

import ctypes
import random

import numpy as np
import pytest

from cache_formats.support.errors import InputError
from lookup_cli.corpus.documents import Passage
from lookup_cli.corpus.tokens.piece_memo import find_split_points
from lookup_cli.corpus.tokens.tokenizing import PassageTokenizer, recut
from lookup_cli.llama.native import llama
from lookup_cli.llama.tokenizer import MAX_RUN_BYTES, Tokenizer
from tests.rig.basics import ROOT
from tests.rig.vocabularies import NAMES

BITS = [
    *"the The it's I'LL don't x Q J 7 42 1234567 3.14 _ __init__ -> ... ) ( ; , . / \\n \" ' é ß".split(),  # noqa: SIM905
    *[
        " ",
        " ",
        " ",
        "  ",
        "     ",
        "\t",
        "\n",
        "\n\n",
        " \n",
        "\r\n",
        "\u00a0",
        "\u3000",
        "\x0b",
        "\x04",
    ],
    *["你好", "世界。", "、", "です", "한국", "😀", "e\u0301", "▁", " J Q"],
]


def mixed_text(tokenizer):
    rng = random.Random(0)
    specials = [tokenizer.decode([token]) for token in tokenizer.special_tokens[:6]]
    odd = "".join(rng.choices([*BITS, *specials], k=20_000))
    cjk = "".join(rng.choices("的一是不了人我在有他这中大来上国。，\n", k=15_000))
    code = "".join(path.read_text() for path in sorted((ROOT / "lookup_cli/spec").rglob("*.py")))
    return (
        (ROOT / "data/corpus.txt").read_text() * 10 + code + odd + cjk + odd[::-1] + " \n"
    ).encode()


def whole(tokenizer, text):
    tokens = (ctypes.c_int32 * (2 * len(text) + 8))()
    return tokens[
        : llama.llama_tokenize(tokenizer.handle, text, len(text), tokens, len(tokens), True, True)
    ]


def in_passages(tokenizer, text, size, memory):
    starts = range(0, len(text), size)
    passages = [Passage(text[at : at + size], "text", at == 0, at == starts[-1]) for at in starts]
    tokenize = PassageTokenizer(tokenizer, memory)
    return np.concatenate([tokenize(passage) for passage in recut(passages, tokenizer)]).tolist()


@pytest.mark.parametrize("name", ["smollm", *NAMES])
def test_tokens_equal_those_of_the_whole_text(vocabulary_path, name):
    tokenizer = Tokenizer.open(vocabulary_path(name))
    text = mixed_text(tokenizer)
    assert (find_split_points(tokenizer) is None) == (name == "bert-bge")
    expected = whole(tokenizer, text)
    assert in_passages(tokenizer, text, 5003, 1 << 24) == expected
    assert in_passages(tokenizer, text, 140_000, 1 << 16) == expected


@pytest.mark.kernels
def test_a_tiny_memo_and_invalid_bytes_change_nothing(tokenizer):
    rng = random.Random(1)
    words = [rng.randbytes(rng.choice([1, 3, 900])).replace(b"\xf4", b"") for _ in range(50)]
    text = b"a ".join(rng.choices(words, k=700)).translate(None, b"\xf5\xf6\xf7")
    assert in_passages(tokenizer, text, 150_000, 1) == whole(tokenizer, text)


@pytest.mark.parametrize("name", ["deepseek-llm", "falcon"])
@pytest.mark.parametrize("character", ["a", " ", "-", "中"])
def test_a_long_run_does_not_overflow_the_stack(vocabulary_path, name, character):
    tokenizer = Tokenizer.open(vocabulary_path(name))
    text = character * 40_000
    assert tokenizer.decode(tokenizer.encode(text.encode())) == text


def test_a_run_past_the_limit_is_refused(tokenizer):
    with pytest.raises(InputError, match="unbroken run"):
        tokenizer.encode(b"a" * (MAX_RUN_BYTES + 1))


def test_bytes_past_unicode_do_not_abort(tokenizer):
    assert tokenizer.decode(tokenizer.encode(b"a\xf7\xbf\xbf\xbfb")) == "a\ufffdb"


def test_an_id_outside_the_vocabulary_does_not_abort(tokenizer):
    with pytest.raises(InputError, match="outside the vocabulary"):
        tokenizer.piece(tokenizer.size)
