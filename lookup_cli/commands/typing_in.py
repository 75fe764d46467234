"""The lines of a chat: typed with line editing, or piped."""

import sys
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
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from lookup_base.signals import Terminated
from lookup_cli.commands.chat import COMMANDS
from lookup_cli.corpus.settings import STDIN, Input, Reading
from lookup_cli.corpus.streams import read_arriving
from lookup_cli.corpus.text import decode, numbered_lines
from lookup_cli.drafting.catalog import METHODS


def piped_lines(reading: Reading) -> Iterator[str]:
    source = Input(STDIN)
    return (line for _, line in numbered_lines(source, decode(source, read_arriving(), reading)))


def typed_lines() -> Iterator[str]:
    """The line history stays in memory: nothing is written unless the user asks."""
    keys = KeyBindings()

    @keys.add("escape", "enter")
    def new_line(event: Any) -> None:
        event.current_buffer.insert_text("\n")

    session: PromptSession[str] = PromptSession(
        [("bold", "> ")],
        prompt_continuation="  ",
        key_bindings=keys,
        completer=_CommandCompleter(),
        complete_while_typing=False,
        reserve_space_for_menu=3,
        output=create_output(sys.stderr),  # Standard output is for the answers alone.
    )
    while True:
        try:
            yield session.prompt()
        except EOFError:
            return
        except Terminated:
            raise
        except KeyboardInterrupt:
            continue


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
            completer = WordCompleter(list(METHODS) if name == "/spec" else [], WORD=True)
        return completer.get_completions(Document(argument), complete_event)
