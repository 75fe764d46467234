"""The lines of a chat: typed with line editing, or piped."""

import contextlib
import select
import sys
import termios
import tty
from collections.abc import Iterable, Iterator
from typing import Any

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import (
    CompleteEvent,
    Completer,
    Completion,
    PathCompleter,
    WordCompleter,
)
from prompt_toolkit.document import Document
from prompt_toolkit.input.typeahead import get_typeahead, store_typeahead
from prompt_toolkit.key_binding import KeyBindings, KeyPress
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output

from lookup_cli.base.threads import Terminated
from lookup_cli.cli.chat.chat import COMMANDS, SETTINGS, model_names
from lookup_cli.corpus.settings import STDIN, Input, Reading
from lookup_cli.corpus.text import decode, numbered_lines, read_arriving
from lookup_cli.spec.catalog import METHODS

_PASTE_PAUSE = 0.05  # Seconds. A long paste comes in several parts.


def piped_lines(reading: Reading) -> Iterator[str]:
    source = Input(STDIN)
    return (line for _, line in numbered_lines(source, decode(source, read_arriving(), reading)))


class Keyboard:
    """The line history stays in memory: nothing is written unless the user asks."""

    def __init__(self) -> None:
        keys = KeyBindings()

        @keys.add("escape", "enter")
        def new_line(event: Any) -> None:
            event.current_buffer.insert_text("\n")

        self._session: PromptSession[str] = PromptSession(
            [("bold", "> ")],
            prompt_continuation="  ",
            key_bindings=keys,
            completer=_CommandCompleter(),
            complete_while_typing=False,
            reserve_space_for_menu=3,
            output=create_output(sys.stderr),  # Standard output is for the answers alone.
        )

    @contextlib.contextmanager
    def unechoed(self) -> Iterator[None]:
        """Buffer any number of keys between prompts, without echo. Ctrl-C still interrupts."""
        before = termios.tcgetattr(sys.stdin)
        try:
            tty.setcbreak(sys.stdin, termios.TCSANOW)
            yield
        finally:
            with contextlib.suppress(termios.error):  # The terminal has gone.
                termios.tcsetattr(sys.stdin, termios.TCSANOW, before)

    def lines(self) -> Iterator[str]:
        while True:
            try:
                store_typeahead(self._session.input, _as_one_message(self._waiting_keys()))
                yield self._session.prompt()
            except EOFError:
                return
            except Terminated:
                raise
            except KeyboardInterrupt:
                continue

    def reply(self) -> str:
        """Read the reply to a question. Keys typed before the question are kept for the chat."""
        earlier, session = self._waiting_keys(), self._session
        try:
            return PromptSession[str](input=session.input, output=session.output).prompt()
        except EOFError:
            return ""
        finally:
            store_typeahead(session.input, earlier)

    def _waiting_keys(self) -> list[KeyPress]:
        source = self._session.input
        keys = get_typeahead(source)
        while not source.closed and select.select([source], [], [], _PASTE_PAUSE * bool(keys))[0]:
            keys += source.read_keys()
        return keys + source.flush_keys()


def _as_one_message(keys: list[KeyPress]) -> list[KeyPress]:
    """Return the keys as one paste if they hold several lines, so that they wait for Enter."""
    if not any(press.key in (Keys.ControlM, Keys.ControlJ) for press in keys[:-1]):
        return keys
    typed = (
        press.data for press in keys if len(press.data) == 1 or press.key == Keys.BracketedPaste
    )
    return [KeyPress(Keys.BracketedPaste, "".join(typed))]


class _CommandCompleter(Completer):
    def get_completions(
        self, document: Document, complete_event: CompleteEvent
    ) -> Iterable[Completion]:
        name, space, argument = document.text_before_cursor.partition(" ")
        completer: Completer
        if not space and name.startswith("/"):
            completer = WordCompleter([usage.split()[0] for usage in COMMANDS], WORD=True)
            argument = name
        elif f"{name} PATH" in COMMANDS:
            completer = PathCompleter(expanduser=True)
        else:
            words = {"/spec": list(METHODS), "/set": list(SETTINGS)}.get(name, [])
            words = model_names() if name == "/model" else words
            completer = WordCompleter(words, WORD=True)
        return completer.get_completions(Document(argument), complete_event)
