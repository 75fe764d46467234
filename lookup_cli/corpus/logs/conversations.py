"""A file's records, with each transcript or exported chat among them as one `Conversation`."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from cache_formats.support.errors import InputError
from lookup_cli.chat.messages import Message, MessageReader, spoken
from lookup_cli.corpus.logs import exports
from lookup_cli.corpus.logs.records import Record
from lookup_cli.corpus.logs.shapes import NAMES
from lookup_cli.corpus.logs.transcripts import Json, Threads, event_of

Records = Iterator[Record | InputError]
Skip = Callable[[InputError], None]

_MAX_PREAMBLE = 200  # Lines of bookkeeping before a transcript's first message.
_OF_BOOKKEEPING = {"type", "record_type", "sessionid", "instructions", "role"}
_OF_AN_ITEM = {"text", "input", "output"}  # In an event, these are no request's fields.


@dataclass(frozen=True)
class Conversation(Record):
    """A chat in which each of the assistant's messages answered a request of its own."""

    @property
    def messages(self) -> list[Message]:
        messages: list[Message] = self.fields["messages"]
        return messages

    @property
    def answers(self) -> list[int]:
        return [at for at, message in enumerate(self.messages) if message["role"] == "assistant"]

    def requests(self) -> Iterator[Record]:
        for at in filter(None, self.answers):
            yield Record({"messages": self.messages[:at]}, f"{self.where}: message {at + 1}")


def with_conversations(records: Records, unread: Counter[str], skip: Skip) -> Records:
    """`unread` counts the parts without text, and `skip` takes a transcript's broken lines."""
    preamble: list[Record | InputError] = []
    for record in records:
        preamble.append(record)
        if isinstance(record, InputError) or len(preamble) > _MAX_PREAMBLE:
            break
        event, keys = event_of(record.fields), set(map(str.lower, record.fields))
        if not NAMES.isdisjoint(keys - _OF_AN_ITEM if event and "type" in keys else keys):
            break
        if event:
            yield from _of_a_transcript(itertools.chain(preamble, records), unread, skip)
            return
        if keys.isdisjoint(_OF_BOOKKEEPING):
            break
    for record in itertools.chain(preamble, records):
        if isinstance(record, InputError) or (entries := exports.entries_of(record.fields)) is None:
            yield record
        else:
            yield from _conversation(entries, record.where, unread)


def _of_a_transcript(records: Records, unread: Counter[str], skip: Skip) -> Records:
    threads = Threads()
    for record in records:
        if isinstance(record, InputError):
            skip(record)  # An agent that is running or was killed leaves one.
        elif event := event_of(record.fields):
            for where, entries in threads.add(event, record.where):
                yield from _conversation(entries, where, unread)
    for where, entries in threads.close():
        yield from _conversation(entries, where, unread)


def _conversation(entries: list[Json], where: str, unread: Counter[str]) -> Records:
    try:
        messages = MessageReader(f"{where}: the conversation", unread).read(entries)
    except InputError as error:
        yield error
        return
    if messages := [it for it in messages if it["role"] == "tool" or spoken(it)]:
        yield Conversation({"messages": messages}, where)
