"""A file's records, with each transcript or exported chat among them as one `Conversation`."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from cache_formats.support.errors import InputError
from lookup_cli.chat.messages import Message, MessageReader, spoken
from lookup_cli.corpus.logs import exports
from lookup_cli.corpus.logs.records import Record
from lookup_cli.corpus.logs.shapes import NAMES
from lookup_cli.corpus.logs.transcripts import Json, Threads, events_of

Records = Iterator[Record | InputError]

MAX_REQUEST_CHARACTERS = 1 << 16  # Of the earlier messages that a request to run again keeps.
_MAX_PREAMBLE = 200  # Lines of bookkeeping before a transcript's first message.
_OF_BOOKKEEPING = {"type", "record_type", "sessionid", "instructions", "role", "$set"}
_OF_AN_ITEM = {"text", "input", "output"}  # In an event, these are no request's fields.


@dataclass(frozen=True)
class Conversation(Record):
    """A chat in which each of the assistant's messages answered a request of its own."""

    num_copied: int = 0  # The first messages of a fork, which another file has too.

    @property
    def messages(self) -> list[Message]:
        messages: list[Message] = self.fields["messages"]
        return messages

    @property
    def answers(self) -> list[int]:
        own = range(self.num_copied, len(self.messages))
        return [at for at in own if self.messages[at]["role"] == "assistant"]

    def utf8(self, text: str) -> bytes:
        """An agent that shortens a tool's result may cut a character in half."""
        return text.encode(errors="replace")

    def requests(self) -> Iterator[Record]:
        messages = self.messages
        ends = [0, *itertools.accumulate(len(spoken(it)) for it in messages)]
        start = num_system = int(messages[0]["role"] == "system")
        for at in filter(None, self.answers):
            while start < at - 1 and ends[at] - ends[start] > MAX_REQUEST_CHARACTERS:
                start += 1
            kept = [*messages[:num_system], *messages[start:at]]
            yield Record({"messages": kept}, f"{self.where}: message {at + 1}")


class Gatherer:
    """Reads one file. All files share `origins`, which has the first file of each id and text."""

    def __init__(
        self,
        name: str,
        origins: dict[object, str],
        unread: Counter[str],
        skip: Callable[[InputError], None],
    ) -> None:
        self._name, self._origins, self._unread, self._skip = name, origins, unread, skip
        self._is_fork = False

    def read(self, records: Records) -> Records:
        preamble: list[Record | InputError] = []
        for record in itertools.islice(records, _MAX_PREAMBLE):
            preamble.append(record)
            if isinstance(record, InputError):
                if len(preamble) == 1:
                    break
                continue
            is_event, keys = bool(events_of(record.fields)), set(map(str.lower, record.fields))
            if not NAMES.isdisjoint(keys - _OF_AN_ITEM if is_event and "type" in keys else keys):
                break
            if is_event:
                yield from self._of_a_transcript(itertools.chain(preamble, records))
                return
            if keys.isdisjoint(_OF_BOOKKEEPING):
                break
        for record in itertools.chain(preamble, records):
            if (
                isinstance(record, Record)
                and (found := exports.entries_of(record.fields)) is not None
            ):
                yield from self._conversation(record.where, found)
            else:
                yield record

    def _of_a_transcript(self, records: Records) -> Records:
        threads = Threads()
        for record in records:
            if isinstance(record, InputError):
                self._skip(record)  # An agent that is running or was killed leaves one.
                continue
            for event in events_of(record.fields):
                self._is_fork |= event.is_fork or (bool(event.key) and self._is_known(event.key))
                for ended in threads.add(event, record.where):
                    yield from self._conversation(*ended)
        for ended in threads.close():
            yield from self._conversation(*ended)

    def _conversation(self, where: str, entries: list[Json]) -> Records:
        try:
            found = MessageReader(f"{where}: the conversation", self._unread).read(entries)
        except InputError as error:
            self._skip(error)
            return
        digest, num_known, messages = hashlib.blake2b(digest_size=12), 0, []
        for message in found:
            if (text := spoken(message)) or message["role"] == "tool":
                messages.append(message)
                digest.update(text.encode(errors="replace") + b"\0")
                num_known += self._is_known(digest.digest())
        if messages:
            yield Conversation({"messages": messages}, where, num_known * self._is_fork)

    def _is_known(self, key: object) -> bool:
        return self._origins.setdefault(key, self._name) != self._name
