import itertools
import sys
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from lookup_base.errors import UsageError
from lookup_cli.commands.answer_options import AnswerOptions
from lookup_cli.commands.drafting_options import DraftFileOptions, DraftingOptions
from lookup_cli.commands.engine_options import EngineOptions, SamplingOptions
from lookup_cli.commands.options import InputOptions, ModelOptions, OutputOptions
from lookup_cli.corpus.settings import STDIN
from lookup_cli.llama.settings import check_choice
from lookup_cli.report.answers import AnswerPrinter, wants_colour
from lookup_cli.report.terminal import note, print_json, quiet_note

if TYPE_CHECKING:
    from lookup_cli.commands.answering import Presenter
    from lookup_cli.engine.loaded_model import Request


def generate(
    *,
    chat: Annotated[bool, Option("--chat", help="Apply the model's chat template.")] = False,
    interactive: Annotated[
        bool,
        Option(
            "-i/-no-cnv",
            "--interactive/--no-conversation",
            "-cnv",
            "--conversation",
            help="Chat. This is the default without a prompt.",
        ),
    ] = False,
    _jinja: Annotated[
        bool, Option("--jinja", help="Run the chat template with Jinja, as is always done.")
    ] = False,
    display_prompt: Annotated[
        bool,
        Option("--display-prompt/--no-display-prompt", help="Print the prompt before the answer."),
    ] = False,
    system: Annotated[
        str | None,
        Option("-sys", "--system-prompt", metavar="TEXT", help="A system message. Implies --chat."),
    ] = None,
    colour: Annotated[
        str,
        Option(
            "-co", "--color", metavar="on|off|auto", help="Colour drafted tokens by their source."
        ),
    ] = "auto",
    check: Annotated[bool, Option("--check", help="Run plain decoding too, and compare.")] = False,
    output: OutputOptions,
    model: ModelOptions,
    source: InputOptions,
    answer: AnswerOptions,
    caches: DraftFileOptions,
    drafting: DraftingOptions,
    sampling: SamplingOptions,
    engine: EngineOptions,
) -> None:
    """Generate text, or chat: the same as plain decoding, in fewer steps.

    -p or -f alone continues raw text. With piped input and no prompt, each line is a turn.

    \b
    Example:
      lookup generate --chat -f data/edit-prompt.txt --temp 0
    """
    check_choice("-co", colour, ("on", "off", "auto"))
    (speculation,), settings = drafting.one("auto").values(), engine.engine()
    stop = [source.typed(text).decode(errors="replace") for text in answer.stop or ()]
    request = answer.request(sampling.sampling(), stop, source.reading())
    text = _read_prompt(source, interactive)
    system = None if system is None else source.typed(system).decode(errors="replace")

    from lookup_cli.commands.answering import Presenter
    from lookup_cli.engine.draft_files import warn_of_unused
    from lookup_cli.engine.loaded_model import LoadedModel
    from lookup_cli.engine.session import Session
    from lookup_cli.jobs.configs import plan_run, prepared

    files = caches.files(source.reading())
    warn_of_unused([speculation], files)
    plan_run(speculation, None, settings)  # What needs no model is refused before a download.
    path = model.find_or_default()
    speculation = prepared(speculation, path, settings, offline=model.offline)
    loaded = LoadedModel(path, settings)
    loaded.constraint(request.structure)  # A bad one is refused before anything is typed.
    session = Session(loaded, speculation, files)
    presenter = Presenter(
        session, wants_colour(colour), output.as_json, check, interactive or text is None
    )
    if display_prompt and text and not output.as_json:
        AnswerPrinter(colour=False).write(text.decode(errors="replace"))
    if interactive or text is None:
        result = _converse(presenter, request, system, text, source)
    else:
        tools = request.offered_tools
        if chat or system is not None or tools is not None:
            contents = {"system": system, "user": text.decode(errors="replace")}
            messages = [
                {"role": role, "content": said}
                for role, said in contents.items()
                if said is not None
            ]
            prompt = loaded.template.encode(messages, tools)
        else:
            prompt = loaded.tokenizer.encode_whole(text)
        result = presenter.show(session.generate(prompt, request))
    if output.as_json:
        print_json(result)


def _read_prompt(source: InputOptions, interactive: bool) -> bytes | None:
    from lookup_cli.corpus.text import MAX_PROMPT_BYTES, read_small_text

    if source.prompt is not None and source.inputs:
        raise UsageError("-p and -f both give the prompt; give one")
    if interactive and any(file.path == STDIN for file in source.inputs):
        raise UsageError("-f - and -i both read standard input; give one")
    if source.prompt is not None:
        return source.typed(source.prompt)
    texts = [read_small_text(file, MAX_PROMPT_BYTES, source.reading()) for file in source.inputs]
    return b"\n".join(texts) if texts else None


def _converse(
    presenter: "Presenter",
    request: "Request",
    system: str | None,
    first: bytes | None,
    source: InputOptions,
) -> dict[str, Any]:
    from lookup_cli.commands.chat import KEYS, Chat
    from lookup_cli.commands.typing_in import piped_lines, typed_lines

    session, on_terminal = presenter.session, sys.stdin.isatty()
    # A template that cannot work is refused before anything is typed.
    session.model.template.render([{"role": "user", "content": "?"}])
    chat = Chat(presenter, request, system, source.reading())
    if on_terminal:
        session.warm_up()
        quiet_note(f"{session.model.gguf.name}. /help lists the commands. {KEYS}")
        note("")
    opening = [chat.as_message(first.decode(errors="replace"))] if first else []
    lines = typed_lines() if on_terminal else piped_lines(source.reading())
    chat.run(itertools.chain(opening, lines), on_terminal=on_terminal)
    if on_terminal and (dynamic := session.files.dynamic) and dynamic.exists():
        quiet_note(f"What was learned is kept in {dynamic}.")
    if not on_terminal and not chat.has_input:
        raise UsageError("there is no prompt: give -p or -f, or pipe lines in")
    return {**(chat.results[-1] if chat.results else {}), "turns": chat.results}
