"""The chat: turns and slash commands, from a terminal or a pipe."""

import functools
import gc
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from cache_formats.support.errors import InputError, UsageError
from lookup_cli.base.threads import Terminated
from lookup_cli.chat.conversation import Conversation
from lookup_cli.chat.messages import Message, spoken
from lookup_cli.cli.chat.code_blocks import write_code
from lookup_cli.cli.chat.presenter import Presenter
from lookup_cli.cli.command_lines.presets import Presets
from lookup_cli.cli.report.answers import ChatTotals, legend, wants_colour
from lookup_cli.cli.report.terminal import note, quiet_note, says_yes, to_stderr, wrapped_note
from lookup_cli.corpus.settings import Input, Reading
from lookup_cli.corpus.text import MAX_PROMPT_BYTES, read_small_text
from lookup_cli.engine.request import Request
from lookup_cli.engine.request_fields import parse_request
from lookup_cli.engine.session import Session
from lookup_cli.engine.settings import AnswerSettings
from lookup_cli.jobs.configs import prepared
from lookup_cli.jobs.saved_chats import chat_replaced_at, load_chat, save_chat
from lookup_cli.llama.settings import Sampling
from lookup_cli.models.local import local_models
from lookup_cli.spec.catalog import METHODS
from lookup_cli.spec.settings import warn_of_unused

# What `/set` can change between turns, by the name of its flag.
SETTINGS = {
    entry.flag.lstrip("-"): (name, entry)
    for name, entry in (Sampling.settings() | AnswerSettings.settings()).items()
    if entry.kind is not bool and name != "reasoning_budget_message"  # A value is one word.
}
COMMANDS = {
    "/help": "list these commands",
    "/stats": "figures for the chat so far",
    "/reset": "start a new chat",
    "/retry": "answer the last message again",
    "/undo": "take back the last message and its answer",
    "/file PATH": "put a file into your next message",
    "/write PATH": "write the last code block to a file; it asks before replacing one",
    "/system [TEXT]": "show or change the system message; /system - removes it",
    "/set [NAME VALUE]": "show or change a setting, such as /set temp 0",
    "/reference PATH": "draft from a file, without showing it to the model",
    "/model [NAME]": "list the models, or go on with another one",
    "/spec TYPE": "draft in another way",
    "/save PATH": "write the chat to a file; it asks before replacing another chat",
    "/load PATH": "go on with a saved chat",
    "/quit": "leave, as Ctrl-D does",
    "/exit": "the same",
}
# As llama-cli and Ollama call them.
_OTHER_NAMES = {"/clear": "/reset", "/regen": "/retry", "/read": "/file", "/bye": "/quit"}
_NUM_RECALLED, _EXCERPT = 4, 120  # Messages that /load shows, and characters at each end.
KEYS = "Alt-Enter starts a new line, Ctrl-C stops an answer, Ctrl-D leaves."
Loader = Callable[[Sequence[Path]], tuple[Session, Request]]  # It takes further references.
Switch = Callable[[str | None], Loader]  # It takes a model's name, or None for the first model.


def model_names() -> list[str]:
    sections = (section.name for section in Presets.of_the_user().models)
    return list(dict.fromkeys([*sections, *(model.name for model in local_models())]))


class Chat:
    def __init__(
        self,
        presenter: Presenter,
        request: Request,
        system: str | None,
        reading: Reading,
        reply: Callable[[], str],
        switch: Switch,
    ) -> None:
        """`reply` reads the answer to a question of ours."""
        self._presenter, self._session, self._switch = presenter, presenter.session, switch
        self._request, self._reading, self._reply = request, reading, reply
        self._conversation = self._conversation_with(self._session, request, system)
        # What /set, /reference and /spec were given holds for the next model too.
        self._assignments, self._references = list[str](), list[Path]()
        self._spec_type: str | None = None
        self._model_name: str | None = None
        self._attached: list[str] = []
        self._sent_files: dict[str, list[str]] = {}  # By the message that they went with.
        self._stop_reason: str | None = None  # Of the last answer.
        self._versions: list[list[Message]] = []  # This chat, as it was loaded and saved.
        self.has_input = self._has_quit = False
        self._num_retries = 0
        self._totals = ChatTotals()
        self.results: list[dict[str, Any]] = []  # Kept only for --json.

    def _conversation_with(
        self, session: Session, request: Request, system: str | None = None
    ) -> Conversation:
        """A template that cannot work is refused now, before anything is typed."""
        (model := session.model).template.render([{"role": "user", "content": "?"}])
        return Conversation(
            model.template,
            lambda num_prompt: model.reserve(num_prompt, self._request.max_tokens),
            system=system,
            tools=request.offered_tools,
        )

    def run(self, lines: Iterable[str], *, on_terminal: bool) -> None:
        """On a terminal, a mistake or Ctrl-C ends the turn. In a pipe it ends the run."""
        num_turns = 0
        for line in lines:
            num_turns += (is_turn := bool(line.strip()) and not line.startswith("/"))
            if is_turn and num_turns == 2 and not on_terminal:
                note("Piped lines are turns of one chat. For separate answers, use --batch FILE.")
            try:
                self.take(line)
            except Terminated:
                raise
            except (KeyboardInterrupt, InputError) as error:
                if not on_terminal:
                    raise
                if isinstance(error, InputError):
                    wrapped_note(str(error))
            if self._has_quit:
                return
            if on_terminal and line.strip():
                note("")

    @staticmethod
    def as_message(text: str) -> str:
        """Return the line that sends `text`, even if that looks like a command."""
        return f"/{text}" if re.match("/[a-z/]", text) else text

    def take(self, line: str) -> None:
        self.has_input = self.has_input or bool(line.strip())
        line = "/help" if line.rstrip() == "/?" else line
        command = re.fullmatch(r"(/[a-z]+)(?: +(.*))?", line.rstrip()) or re.fullmatch(
            r"(?s)(/system)\s+(.*)", line.rstrip()
        )
        if command is None:
            if line.strip():
                self.say(line[1:] if re.match("//[a-z/]", line) else line)
            return
        name, argument = _OTHER_NAMES.get(command[1], command[1]), command[2] or ""
        usage = next((usage for usage in COMMANDS if usage.split()[0] == name), None)
        if usage is None:
            raise UsageError(
                f"{name}: no such command; /help lists them, and /{name} sends it as text"
            )
        if "[" not in usage and bool(argument) != (" " in usage):
            types = f", with one of {', '.join(METHODS)}" if "TYPE" in usage else ""
            raise UsageError(f"{name}: write it as {usage}{types}")
        action: Callable[..., None] = getattr(self, f"_{name[1:]}")
        if usage.endswith("PATH"):
            action(_typed_path(argument))
        else:
            action(*filter(None, [argument]))

    def say(self, text: str, *, is_retry: bool = False) -> None:
        attached, self._attached = ([], self._attached) if is_retry else (self._attached, [])
        question, request = "\n\n".join([*attached, text]), self._request
        turn = self._conversation.ask(question, request.max_tokens, request.template_options)
        self._sent_files |= {question: attached} if attached else {}
        self._num_retries = self._num_retries + 1 if is_retry else 0
        # A retry with the same seed would say the same.
        request = replace(request, prompt=turn.prompt, messages=turn.messages)
        request = request.seeded(offset=self._num_retries)
        generation = self._session.generate(request, num_known=turn.num_known)
        self._presenter.show_prompt(turn.prompt[turn.num_shown :])
        try:
            result = self._presenter.show(generation)
        finally:
            answer = generation.answer
            own = answer.tokens[:-1] if answer.stop_reason == "eos" else answer.tokens
            self._conversation.add_answer(answer.parts, answer.text, own)
            self._stop_reason = answer.stop_reason or "interrupted"
            self._totals.add(generation.answer.as_json())
        if self._presenter.as_json:
            self.results.append(result)

    def _help(self) -> None:
        for usage, meaning in COMMANDS.items():
            wrapped_note(f"{usage:19}{meaning}", indent=19)
        wrapped_note(f"{', '.join(_OTHER_NAMES)} work too. {KEYS}")
        for line in legend(colour=wants_colour(self._presenter.colour)):
            to_stderr(line)

    def _quit(self) -> None:
        self._has_quit = True

    _exit = _quit

    def _stats(self) -> None:
        for line in self._totals.lines(
            self._session.speculation.spec_type, self._session.model.largest_context
        ):
            wrapped_note(line, indent=10)

    def _reset(self) -> None:
        self._conversation.reset()
        self._attached, self._versions = [], []
        quiet_note("This is a new chat.")

    def _retry(self) -> None:
        if (question := self._conversation.take_back()) is None:
            raise UsageError("/retry: there is no message to answer again")
        self.say(question, is_retry=True)

    def _undo(self) -> None:
        if (question := self._conversation.take_back()) is None:
            raise UsageError("/undo: there is no message to take back")
        # Files that went with it are back too, for the next message.
        files = self._sent_files.pop(question, [])
        self._attached[:0], said = files, question.removeprefix("\n\n".join([*files, ""]))
        quiet_note(f"Took back: {_shortened(said)}")
        if files:
            quiet_note("What /file added to it goes with your next message.")

    def _system(self, text: str | None = None) -> None:
        if text:
            self._conversation.set_system(None if text == "-" else text)
        system = self._conversation.system
        wrapped_note(f"System: {system[0]['content']}" if system else "There is no system message.")

    def _set(self, assignment: str | None = None) -> None:
        if assignment:
            self._request = _with_setting(self._request, assignment)
            self._assignments.append(assignment)
        sampling = self._request.sampling.over(self._session.model.recommended)
        now = vars(sampling.values) | self._request.given
        shown = (
            f"{flag}={now[name]}"
            for flag, (name, entry) in SETTINGS.items()
            if not entry.panel or name in sampling.given
        )
        quiet_note(", ".join(shown))

    def _write(self, path: Path) -> None:
        messages, encoding = self._conversation.messages, self._reading.encoding
        write_code(path, messages, self._stop_reason, encoding, self._reply)

    def _file(self, path: Path) -> None:
        text = read_small_text(Input(path), MAX_PROMPT_BYTES, self._reading).decode(
            errors="replace"
        )
        self._attached.append(f"{path.name}:\n{text}")
        quiet_note(f"{path} goes with your next message.")

    def _reference(self, path: Path) -> None:
        files = self._session.files
        self._session.reconfigure(
            self._session.speculation, replace(files, references=(*files.references, path))
        )
        self._references.append(path)
        quiet_note(f"{path} is a reference now.")
        warn_of_unused([self._session.speculation], self._session.files)

    def _model(self, name: str | None = None) -> None:
        if not name:
            wrapped_note(f"This is {self._session.model.gguf.name}. /model NAME goes on with:")
            for known in model_names():
                wrapped_note(f"  {known}", indent=4)
            return
        load, messages = self._switch(name := str(_typed_path(name))), self._conversation.messages
        try:
            self._change_model(load, messages)
        except Terminated:
            raise
        except (InputError, MemoryError, KeyboardInterrupt) as error:
            failure = InputError(
                f"{error}" if isinstance(error, InputError) else f"{name}: did not load"
            )
        else:
            self._model_name = name
            quiet_note(f"This is {self._session.model.gguf.name} now, and the chat goes on.")
            return
        try:
            self._change_model(self._switch(self._model_name), messages)
        except (InputError, KeyboardInterrupt) as error:
            wrapped_note(f"{failure}. The model before did not load again either. {error}")
            raise Terminated from None
        raise failure

    def _change_model(self, load: Loader, messages: list[Message]) -> None:
        """The old model goes first, since two may not fit."""
        for holder, name in (
            (self, "_session"),
            (self, "_conversation"),
            (self._presenter, "session"),
        ):
            vars(holder).pop(name, None)
        gc.collect()  # A model is part of cycles.
        session, request = load(self._references)
        self._conversation = self._conversation_with(session, request)
        self._conversation.replace(messages)
        self._request = functools.reduce(_with_setting, self._assignments, request)
        self._presenter.session = self._session = session
        if self._spec_type:
            self._spec(self._spec_type)

    def _spec(self, spec_type: str) -> None:
        session, wanted = self._session, replace(self._session.speculation, spec_type=spec_type)
        session.reconfigure(
            prepared(wanted, session.model.gguf.path, session.model.engine), session.files
        )
        self._spec_type = spec_type
        quiet_note(f"Drafting with {spec_type} now.")
        warn_of_unused([session.speculation], session.files)

    def _save(self, path: Path) -> None:
        messages, old = self._conversation.messages, list(chat_replaced_at(path))
        if old not in (messages[: len(old)], *self._versions):
            note(f"{path} holds another chat, of {len(old)} messages. Replace it? [y/N]")
            if not says_yes(self._reply()):
                quiet_note(f"{path} stays as it was.")
                return
        save_chat(path, messages)
        self._versions.append(list(load_chat(path)))
        quiet_note(f"Saved to {path}.")

    def _load(self, path: Path) -> None:
        self._conversation.replace(load_chat(path))
        self._versions = [self._conversation.messages.copy()]
        self._stop_reason, count = None, len(self._conversation.messages)
        quiet_note(f"Loaded {count} messages. A file holds no settings, so those of /set stay.")
        for message in self._conversation.messages[-_NUM_RECALLED:]:
            said = message["content"] or spoken(message)
            wrapped_note(f"{message['role']}: {_shortened(said)}", indent=2)


def _with_setting(request: Request, assignment: str) -> Request:
    words = assignment.replace("=", " ").split()
    if len(words) != 2:
        raise UsageError("/set: write it as /set NAME VALUE, or alone to see the settings")
    if (flag := words[0].lstrip("-").lower().replace("_", "-")) not in SETTINGS:
        raise UsageError(f"/set: {words[0]!r} is not one of {', '.join(SETTINGS)}")
    name, entry = SETTINGS[flag]
    try:
        value = entry.kind(words[1].lower()) if entry.kind in (int, float, str) else words[1]
    except ValueError:
        wanted = "a number" if entry.kind is float else "a whole number"
        raise UsageError(f"/set {flag}: {words[1]!r} is not {wanted}") from None
    return parse_request({name: value}, request, {name: entry.flag})


def _shortened(text: str) -> str:
    words = " ".join(text.split())
    return words if len(words) <= 2 * _EXCERPT else f"{words[:_EXCERPT]} … {words[-_EXCERPT:]}"


def _typed_path(text: str) -> Path:
    """Dragging a file into a terminal adds quotes, or backslashes before spaces."""
    if "\0" in text:
        raise UsageError(f"{text!r}: is not a file name")
    quoted = re.fullmatch(r"""(['"])(.*)\1""", text)
    return Path(os.path.expanduser(quoted[2] if quoted else text.replace("\\ ", " ")))
