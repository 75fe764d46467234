"""An agent's long calls: how well a copied file is drafted, and what streaming a call costs."""

import json
import time
from pathlib import Path

from harness import arguments, print_machine, print_markdown, spread

from lookup_cli.api import Model, Sampling
from lookup_cli.chat.splitting import Form
from lookup_cli.chat.syntaxes import SYNTAXES
from lookup_cli.constraints.structure import Tools
from lookup_cli.engine.answer import Answer
from lookup_cli.engine.events import Finish, Token
from lookup_cli.engine.output_parser import OutputParser

TEXT = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
WRITE = {"name": "write", "description": "Write a file with this text.", "parameters": TEXT}
PAIRS = {
    "Qwen's XML": "<parameter=text>\n{}\n</parameter>",
    "Gemma": 'text:<|"|>{}<|"|>',
    "LFM2": "text='{}'",
}


def streaming() -> None:
    rows, line = [], ["    x", " =", ' "a', '",', " b", "[1", "]\n"]
    for syntax in (s for s in SYNTAXES if s.family in ("Hermes", *PAIRS)):
        before, after = (
            (syntax.opening + syntax.call + syntax.closing)
            .replace("~", "")
            .replace("$name", "write")
            .split("$arguments")
        )
        opening, closing = PAIRS.get(syntax.family, '{"text": "{}"}').split("{}")
        body = line if syntax.notation else [json.dumps(text)[1:-1] for text in line]
        seconds = {}
        for count in (2000, 20_000) * 5:
            answer = Answer(0, structure=Tools.parse([WRITE], "auto", ""), form=Form(syntax=syntax))
            texts = [before + opening, *body * (count // len(body)), closing + after]
            parser, started = OutputParser(answer), time.perf_counter()
            sizes = [len(list(parser.parse([Token(0, text, None, None)]))) for text in texts]
            list(parser.parse([Finish("eos")]))
            seconds.setdefault(count, []).append(time.perf_counter() - started)
            assert min(sizes) == 2, "each token has brought more of the arguments"
        ratios = [long / short for short, long in zip(*seconds.values(), strict=True)]
        rows.append(
            [syntax.family, spread([1e3 * s for s in seconds[20_000]], 0), spread(ratios, 1)]
        )
    print_markdown(["syntax", "a call of 20,000 tokens, ms", "times one of 2,000"], rows)


def copying(model: Model, files: list[Path]) -> None:
    rows = []
    for file in files:
        text = "".join(file.read_text().splitlines(keepends=True)[:60])
        asked = {
            "plain": ("Repeat this file exactly, with no other words.", {}),
            "call": (
                "Write this file out exactly, with the tool.",
                {"tools": [WRITE], "tool_choice": "write"},
            ),
        }
        found = []
        for instruction, fields in asked.values():
            chat = [{"role": "user", "content": f"{instruction}\n\n{text}"}]
            settings = {"sampling": Sampling(temperature=0), "reasoning": "off", "max_tokens": 1000}
            found.append(model.session().generate(chat, **settings, **fields).result())
        plain, call = (result["n_predict"] / result["n_steps"] for result in found)
        written = [json.loads(c["function"]["arguments"])["text"] for c in found[1]["tool_calls"]]
        kept = (
            sum(line in copy for line in text.splitlines())
            for copy in (found[0]["text"], "".join(written))
        )
        rows.append(
            [
                file.name,
                f"{plain:.2f}",
                f"{call:.2f}",
                f"{call / plain:.0%}",
                "{} and {}".format(*kept),
            ]
        )
    print_markdown(
        ["60 lines of", "tokens a step: a plain copy", "in a call", "share", "lines copied"], rows
    )


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("files", type=Path, nargs="*", help="to copy")
    options = parser.parse_args()
    print_machine()
    streaming()
    if options.files:
        copying(Model(options.model), options.files)


if __name__ == "__main__":
    main()
