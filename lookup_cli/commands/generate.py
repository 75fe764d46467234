from typing import Annotated

from typer import Option

from cache_formats.errors import UsageError
from lookup_cli.commands.drafting_options import DraftingOptions, SourceOptions
from lookup_cli.commands.engine_options import EngineOptions, SamplingOptions
from lookup_cli.commands.options import InputOptions, ModelOptions, OutputOptions
from lookup_cli.model.settings import check_choice
from lookup_cli.report.answers import AnswerPrinter, summary_of, wants_colour
from lookup_cli.report.terminal import note, print_json

MAX_PROMPT_BYTES = 1 << 24


def generate(
    *,
    max_tokens: Annotated[
        int,
        Option(
            "-n",
            "--predict",
            "--n-predict",
            metavar="N",
            help="Most tokens to generate. -1 is no limit.",
        ),
    ] = -1,
    chat: Annotated[bool, Option("--chat", help="Apply the model's chat template.")] = False,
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
    output: OutputOptions,
    model: ModelOptions,
    source: InputOptions,
    caches: SourceOptions,
    drafting: DraftingOptions,
    sampling: SamplingOptions,
    engine: EngineOptions,
) -> None:
    """Generate text: the same as plain decoding, in fewer steps.

    \b
    Example:
      lookup generate --chat -f data/edit-prompt.txt --temp 0
    """
    from lookup_cli.corpus.text import read_small_text
    from lookup_cli.jobs.loaded_model import LoadedModel
    from lookup_cli.jobs.session import Ask, Session
    from lookup_cli.jobs.sources import warn_of_unused
    from lookup_cli.model.chat_template import ChatTemplate

    check_choice("-co", colour, ("on", "off", "auto"))
    if source.prompt is not None and source.inputs:
        raise UsageError("-p and -f both give the prompt; give one")
    (speculation,), settings = drafting.one("auto").values(), engine.engine()
    ask = Ask(max_tokens=max_tokens, sampling=sampling.sampling())
    texts = [read_small_text(file, MAX_PROMPT_BYTES, source.reading()) for file in source.inputs]
    text = b"\n".join(texts) if texts else source.typed(source.prompt or "")
    warn_of_unused([speculation], caches.sources(source.reading()))
    loaded = LoadedModel(model.find_or_default(), settings)
    session = Session(loaded, speculation, caches.sources(source.reading()))
    if chat or system is not None:
        messages = [{"role": "user", "content": text.decode(errors="replace")}]
        if system is not None:
            messages.insert(
                0, {"role": "system", "content": source.typed(system).decode(errors="replace")}
            )
        prompt = ChatTemplate(loaded.tokenizer).encode(messages)
    else:
        prompt = loaded.tokenizer.encode_whole(text)

    generation, printer = session.generate(prompt, ask), AnswerPrinter(wants_colour(colour))
    try:
        for chunk in generation:
            if not output.as_json:
                printer.write(chunk.text, chunk.source)
    finally:
        session.save()
    if output.as_json:
        print_json(generation.answer.as_json())
    printer.end_line()
    note(summary_of(generation.answer.as_json()))
