"""The prompt for filling in the middle of a file, laid out as llama-server does it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cache_formats.tables import BREAK, Tokens
from lookup_cli.llama.tokenizer import Tokenizer

_LONGEST_TOKEN = 16  # In bytes, on average. Text beyond what could fit is not even tokenized.


class Gap(NamedTuple):
    before: bytes
    after: bytes
    line: bytes = b""  # The line that is being typed, which goes on from `before`.
    files: Sequence[tuple[bytes, bytes]] = ()  # Other files' names and texts.


def infill_prompt(
    tokenizer: Tokenizer, gap: Gap, near: int, context: int
) -> tuple[Tokens, Tokens] | None:
    """Return the prompt, and the text that it had no room for. None if the model cannot fill in.

    The text around the gap gets `near` tokens, three quarters of them before it. Other files get
    what is left of `context`.
    """
    marks = tokenizer.infill_marks
    if min(marks["pre"], marks["suf"], marks["mid"]) < 0:
        return None
    most = _LONGEST_TOKEN * max(near, context)

    def encode(text: bytes) -> Tokens:
        return tokenizer.encode(text, parse_special=False)

    def heading(name: bytes) -> list[int]:
        return [marks["sep"], *encode(name + b"\n")] if marks["sep"] >= 0 else []

    others: list[int] = [marks["rep"], *encode(b"myproject\n")] if marks["rep"] >= 0 else []
    sizes = np.cumsum([len(name) + len(text) for name, text in gap.files][::-1])
    for name, text in gap.files[max(0, len(sizes) - 1 - int(np.searchsorted(sizes, most))) :]:
        others += heading(name[:256]) or encode(b"\n\n--- snippet ---\n\n").tolist()
        others += encode(text[-most:]).tolist()
    others += heading(b"filename")
    before, after, line = (
        encode(gap.before[-most:]),
        encode(gap.after[:most]),
        encode(gap.line[-most:]),
    )
    first, last = max(0, len(before) - 3 * (near // 4)), max(0, near // 4 - 2 - len(line))
    around: list[ArrayLike] = [
        marks["pre"],
        before[first:],
        line,
        marks["suf"],
        after[:last],
        marks["mid"],
    ]
    own = np.hstack([tokenizer.opening, *around], dtype=np.int32)
    skipped = max(0, len(others) - max(0, context - len(own)))
    extra = np.array(others, np.int32)
    left_out = np.hstack(
        [extra[:skipped], BREAK, before[:first], BREAK, after[last:]], dtype=np.int32
    )
    return np.concatenate([extra[skipped:], own]), left_out
