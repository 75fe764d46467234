import contextlib
import fcntl
import itertools
import sys
import termios
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit

from cache_formats.support.errors import InputError, UsageError
from lookup_cli.base.settings import setting
from lookup_cli.cli.command_lines.flags import Words
from lookup_cli.cli.command_lines.line import CommandLine
from lookup_cli.cli.command_lines.presets import Presets
from lookup_cli.cli.commands.batch import BatchOptions, print_batch
from lookup_cli.cli.options.answers import AnswerOptions
from lookup_cli.cli.options.common import InputOptions, ModelOptions, Printing
from lookup_cli.cli.options.drafting import DraftingOptions
from lookup_cli.cli.parsing import Without
from lookup_cli.cli.report.answers import TRY_CHAT, is_empty
from lookup_cli.cli.report.terminal import note, print_json, quiet_note
from lookup_cli.corpus.settings import STDIN
from lookup_cli.llama.settings import SWITCH, Engine, Sampling
from lookup_cli.spec.settings import DraftFiles, ModelledSeconds, Speculation

if TYPE_CHECKING:
    from lookup_cli.chat.templates.jinja import TemplateSource
    from lookup_cli.cli.chat.chat import Loader, Switch
    from lookup_cli.cli.chat.presenter import Presenter
    from lookup_cli.engine.request import Request
    from lookup_cli.engine.session import Session


def generate(
    *,
    chat: bool = setting("--chat", "Apply the model's chat template.", False),
    interactive: bool = setting(
        "-i/-no-cnv --interactive/--no-conversation -cnv --conversation",
        "Chat. This is the default without a prompt.",
        False,
    ),
    _jinja: bool = setting(
        "--jinja", "Run the chat template with Jinja, as is always done.", False
    ),
    display_prompt: bool = setting(
        "--display-prompt/--no-display-prompt", "Print the prompt before the answer.", False
    ),
    system: str | None = setting("-sys --system-prompt", "A system message. Implies --chat."),
    colour: str = setting(
        "-co --color", "Colour drafted tokens by their source.", "auto", choices=SWITCH
    ),
    check: bool = setting("--check", "Run plain decoding too, and compare.", False),
    output: Printing,
    model: ModelOptions,
    source: Annotated[InputOptions, Without({"prompt_field", "include", "exclude"})],
    many: BatchOptions,
    answer: AnswerOptions,
    caches: DraftFiles,
    drafting: DraftingOptions,
    sampling: Sampling,
    engine: Engine,
    line: CommandLine,
    modelled: ModelledSeconds | None,
) -> None:
    """Generate text, or chat: the same as plain decoding, in fewer steps.

    -p or -f alone continues raw text. Together, -p is an instruction for the file. With piped input
    and no prompt, each line is a turn.

    \b
    Example:
      lookup generate --chat -f data/edit-prompt.txt --temp 0
    """
    (speculation,) = drafting.one("auto").values()
    request = answer.request(sampling, source.reading())
    corpus = many.corpus(source, engine)
    if corpus and (interactive or source.inputs or display_prompt):
        raise UsageError("--batch holds the prompts, so it takes no -f, -i or --display-prompt")
    template = answer.template(source.reading())
    chat = chat or template is not None
    is_message = chat or interactive or system is not None or bool(request.tools)
    text = _read_prompt(source, interactive, is_message)
    if system is not None:
        system = source.typed(system, is_message=True).decode(errors="replace")

    from lookup_cli.cli.chat.presenter import Presenter
    from lookup_cli.jobs.prompts import Framing

    files = replace(caches, reading=source.reading())
    shares = line.has_preset_caches
    session = _open(model, speculation, files, engine, template, modelled, shares_caches=shares)
    # A bad one is refused before anything is typed.
    session.model.forms.structure_constraint(request.structure)
    if corpus:
        from lookup_cli.jobs.batch import Batch

        shapes, framing = corpus.shapes(session.model.tokenizer.size), Framing(chat, system, text)
        batch = Batch(session, shapes, request, framing=framing, check=check)
        print_batch(batch, corpus, many.results)
        return
    if source.prompt is not None and not (interactive or source.inputs) and _input_waits():
        note("Standard input is left unread. To give it after the -p text, add `-f -`.")
    in_chat = interactive or text is None
    presenter = Presenter(session, colour, output.as_json, check, in_chat, display_prompt)
    if interactive or text is None:
        del session  # After /model, nothing may hold the first model.
        result = _converse(presenter, request, system, text, source, partial(_switch, line))
    else:
        framing = Framing(chat, system)
        prompt = framing.around(text, has_tools=bool(request.tools))
        generation = session.generate(replace(request, prompt=prompt))
        tokens, opening = generation.request.prompt_tokens, session.model.tokenizer.opening
        presenter.show_prompt(tokens if generation.request.is_chat else tokens[len(opening) :])
        result = presenter.show(generation)
        if framing.is_raw and is_empty(result):
            note(f"The answer came out empty. {TRY_CHAT}")
    if output.as_json:
        print_json(result)
    if presenter.has_failed and not (in_chat and sys.stdin.isatty()):
        raise Exit(1)


def _open(
    model: ModelOptions,
    speculation: Speculation,
    files: DraftFiles,
    engine: Engine,
    template: "TemplateSource | None",
    modelled: ModelledSeconds | None,
    *,
    shares_caches: bool,
) -> "Session":
    from lookup_cli.engine.loaded_model import LoadedModel
    from lookup_cli.engine.session import Session
    from lookup_cli.spec.draft_files import for_tokenizer

    path, speculation = model.find_for(speculation, files, engine)
    loaded = LoadedModel(path, engine, template, speculation=speculation, modelled=modelled)
    if shares_caches and files.has_caches:
        files = for_tokenizer(files, loaded.tokenizer.vocabulary)
    return Session(loaded, speculation, files, background=True)


def _switch(line: CommandLine, name: str | None) -> "Loader":
    """Check another model as if the line had named it, with its presets. None is the line's own."""
    line = line.for_model(Words("-m", [name])) if name else line
    line = line.with_presets([Presets.of_the_user()])
    for said in line.notes:
        note(said)
    given = SimpleNamespace(**line.parsed())
    (speculation,), reading = given.drafting.one("auto").values(), given.source.reading()
    request, template = (
        given.answer.request(given.sampling, reading),
        given.answer.template(reading),
    )
    if name and not (path := given.model.find_or_default()).is_file():
        raise InputError(f"{path}: is no file, and no name that /model lists")

    def load(references: Sequence[Path]) -> tuple["Session", "Request"]:
        listed = (*given.caches.references, *references)
        files = replace(given.caches, reading=reading, references=listed)
        arguments = given.model, speculation, files, given.engine, template, given.modelled
        return _open(*arguments, shares_caches=True), request

    return load


def _read_prompt(source: InputOptions, interactive: bool, is_message: bool) -> bytes | None:
    from lookup_cli.corpus.logs.formats import BY_SUFFIX, recognise
    from lookup_cli.corpus.text import MAX_PROMPT_BYTES, read_small_text, suffix_of

    if interactive and any(file.path == STDIN for file in source.inputs):
        raise UsageError("-f - and -i both read standard input; give one")
    texts = []
    for file in source.inputs:
        texts.append(text := read_small_text(file, MAX_PROMPT_BYTES, source.reading()))
        if BY_SUFFIX.get(suffix_of(file)) == "jsonl" or recognise(
            text[:4096].decode(errors="replace")
        ):
            note(f"{file} is one prompt here. To answer each of its records, use --batch.")
    parts = [] if source.prompt is None else [source.typed(source.prompt, is_message=is_message)]
    parts += [b"\n".join(texts)] if texts else []
    return b"\n\n".join(parts) if parts else None


def _input_waits() -> bool:
    try:
        return not sys.stdin.isatty() and any(fcntl.ioctl(sys.stdin, termios.FIONREAD, bytes(4)))
    except (OSError, ValueError):  # It is no pipe or file.
        return False


def _converse(
    presenter: "Presenter",
    request: "Request",
    system: str | None,
    first: bytes | None,
    source: InputOptions,
    switch: "Switch",
) -> dict[str, Any]:
    from lookup_cli.cli.chat.chat import KEYS, Chat
    from lookup_cli.cli.chat.keyboard import Keyboard, piped_lines

    on_terminal = sys.stdin.isatty()
    keyboard = Keyboard() if on_terminal else None
    lines = keyboard.lines() if keyboard else piped_lines(source.reading())
    reply = keyboard.reply if keyboard else lambda: next(lines, "")
    chat = Chat(presenter, request, system, source.reading(), reply, switch)
    if on_terminal:
        presenter.session.warm_up()
        quiet_note(f"{presenter.session.model.gguf.name}. /help lists the commands. {KEYS}")
        note("")
    opening = [chat.as_message(first.decode(errors="replace"))] if first else []
    with keyboard.unechoed() if keyboard else contextlib.nullcontext():
        chat.run(itertools.chain(opening, lines), on_terminal=on_terminal)
    if on_terminal and (dynamic := presenter.session.files.dynamic) and dynamic.exists():
        quiet_note(f"What was learned is kept in {dynamic}.")
    if not on_terminal and not chat.has_input:
        raise UsageError("there is no prompt: give -p or -f, or pipe lines in")
    return {**(chat.results[-1] if chat.results else {}), "turns": chat.results}
