"""Split points: the pairs of bytes that a tokenizer never merges across."""

import string

import numpy as np

from lookup_cli.corpus.encoder import Encoder, encode_after
from lookup_cli.corpus.piece_memo import LEAD, SEPARATOR, PieceMemo, SplitPoints

_WORD = list((string.ascii_letters + string.digits).encode())
_MARKS = list(string.punctuation.replace("'", "").encode())  # An apostrophe can start "'s".
_VISIBLE = slice(ord("!"), ord("~") + 1)
_SAMPLES = [
    "the quick fox's tail, and it'll go; I'M 1234567 3.14159 1,000,000 x86_64 camelCase snake_case",
    "def f(a, b):\n    return a[0]+b['k']->c  # note\n\n\n\tif (x<=y) {\r\n  z++;\r\n}\n",
    "two  spaces   three \n trailing \n\n  \t \n x\u00a0y \u3000z.\n \n/usr/bin/env https://a.b/c?d=1",
    "naïve café, Ünï 你好，世界。\n日本語のtext、한국어 12月3日 мир. 😀 a😀 (é) e\u0301, ▁x a▁",
    "of the in the to be as well as <a> <b> </p> \"quoted\" 'single' a--b ... $5 50% @x #1 \\n J Q",
]


def find_split_points(encoder: Encoder) -> SplitPoints | None:
    """Return the split points, or None if text must be tokenized without splitting.

    A split point lies after a word or before a space, where common pre-tokenizers end a piece, and
    no token may contain its two bytes. The result is then tested against the tokenizer.
    """
    if not encoder.merges_bytes:
        return None
    at_spaces = np.zeros((256, 256), bool)
    at_spaces[_VISIBLE, ord(" ")] = True
    after_words = at_spaces.copy()
    after_words[np.ix_(_WORD, [*_MARKS, *b"\n\t"])] = True

    allowed = np.ones((256, 256), bool)
    spellings = np.frombuffer(b"\0".join(encoder.pieces), np.uint8)
    allowed[spellings[:-1], spellings[1:]] = False
    # A special token can change how the text after it is tokenized.
    for token in encoder.special_tokens:
        allowed[list(encoder.pieces[token][-1:])] = False
    # A piece is tokenized between two separators, so its borders with them must be split points
    # too.
    allowed &= allowed[:, [ord(" ")]] & allowed[[LEAD[0]], :]
    if not allowed[SEPARATOR[1], ord(" ")]:
        return None
    choices = (after_words & allowed, at_spaces & allowed)
    return next((split_points for split_points in choices if _holds(encoder, split_points)), None)


def _holds(encoder: Encoder, split_points: SplitPoints) -> bool:
    specials = [encoder.pieces[token] for token in encoder.special_tokens[:8]]
    probes = [sample.encode() for sample in _SAMPLES]
    probes += [b"a%s b %s\nc1%s" % (special, special, special) for special in specials]
    for before in (b"word", b"A", b"12", b"1234", b"x_y"):
        for after in (b"", b"s", b"Word", b"5", b"5678", b" ", b"  x", b"\n", b"\n\n y", b")"):
            probes += [before + bytes([mark]) + after for mark in (*_MARKS, *b" \n\t")]
    text = b" " + b" ".join(probes) + b" end"
    memoized = PieceMemo(encoder, split_points, 1 << 20).encode(text)
    return np.array_equal(memoized, encode_after(encoder, LEAD, text))
