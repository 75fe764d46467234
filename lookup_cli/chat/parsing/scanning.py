"""Reading a text that is still growing. A method yields until it has enough text to decide."""

import contextlib
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import TypeVar

Result = TypeVar("Result")
Waiting = Generator[None, None, Result]


class Scanner:
    """Text that has been read is dropped, so a long text costs no more than its length."""

    def __init__(self) -> None:
        self._text, self._at = "", 0
        self._is_whole, self._num_attempts = False, 0

    def add(self, text: str, *, is_last: bool) -> None:
        if not self._num_attempts:
            self._text, self._at = self._text[self._at :], 0
        self._text += text
        self._is_whole = is_last

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """If the block raises ValueError, go back to where it began."""
        start = self._at
        self._num_attempts += 1
        try:
            yield
        except ValueError:
            self._at = start
        finally:
            self._num_attempts -= 1

    def is_at_the_end(self) -> Waiting[bool]:
        while self._at == len(self._text) and not self._is_whole:
            yield
        return self._at == len(self._text)

    def is_at(self, *literals: str) -> Waiting[bool]:
        while not self._text.startswith(literals, self._at):
            beginning = self._text[self._at : self._at + max(map(len, literals))]
            if self._is_whole or not any(literal.startswith(beginning) for literal in literals):
                return False
            yield
        return True

    def skip(self, literal: str) -> Waiting[bool]:
        is_there = yield from self.is_at(literal)
        self._at += len(literal) * is_there
        return is_there

    def one(self) -> Waiting[str]:
        if (yield from self.is_at_the_end()):
            raise ValueError("the text has ended")
        self._at += 1
        return self._text[self._at - 1]

    def take(self, word: str) -> Waiting[str]:
        """Return a short run of the characters that the pattern `word` repeats."""
        yield from self.is_at_the_end()
        while found := re.compile(word).match(self._text, self._at):
            if self._is_whole or found.end() < len(self._text):
                self._at = found.end()
                return found[0]
            yield
        raise ValueError(word)

    def stream(self, run: str, write: Callable[[str], None], unsure: str = "") -> Waiting[None]:
        """Hand on a run of any length as it comes. It may go on where only `unsure` is left."""
        while True:
            found = re.compile(run).match(self._text, self._at)
            assert found, "a run may be empty"
            self._at = found.end()
            write(found[0])
            if self._is_whole or self._text[self._at : self._at + 2] not in ("", unsure):
                return
            yield

    def up_to(
        self, marks: Sequence[str], write: Callable[[str], None], *, may_end: bool = False
    ) -> Waiting[None]:
        """Hand on the text before the first of the marks, as it comes."""
        while not (found := first_of(marks, self._text, self._at)) and not self._is_whole:
            start, self._at = self._at, max(self._at, start_of_partial(self._text, marks))
            write(self._text[start : self._at])
            yield
        if not (found or may_end):
            raise ValueError(marks)
        start, self._at = self._at, found.start() if found else len(self._text)
        write(self._text[start : self._at])


def start_of_partial(text: str, marks: Iterable[str]) -> int:
    """Return where the text ends in the beginning of a mark, or else its length."""
    starts = (
        at
        for mark in marks
        for at in range(max(0, len(text) - len(mark) + 1), len(text))
        if mark.startswith(text[at:])
    )
    return min(starts, default=len(text))


def first_of(marks: Sequence[str], text: str, start: int = 0) -> re.Match[str] | None:
    return re.compile("|".join(map(re.escape, marks))).search(text, start) if marks else None
