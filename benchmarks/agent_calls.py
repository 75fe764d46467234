"""An agent's long calls: how well a copied file is drafted, and what streaming a call costs."""

import itertools
import json
import time
from pathlib import Path
from typing import Any

import numpy as np
from harness import arguments, print_machine, print_markdown, spread
from live import REFERENCE_COSTS

from lookup_cli.api import Model
from lookup_cli.chat.parsing.splitting import Form
from lookup_cli.chat.parsing.syntaxes import SYNTAXES
from lookup_cli.constraints.structure import Tools
from lookup_cli.engine.answer import Answer, OutputParser
from lookup_cli.engine.events import Finish, Token
from lookup_cli.llama.settings import Sampling
from lookup_cli.spec.costs.curve import NUM_SIZES, CostCurve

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


class HeldCurve(CostCurve):
    """Real steps do not correct it, so that two answers plan their drafts by the same prices."""

    wants_plain_step = wants_larger_step = False

    def observe(self, size: int, length: int, seconds: float) -> None:
        pass

    observe_prefill = observe


def copy(model: Model, instruction: str, text: str, **fields: Any) -> dict[str, Any]:
    chat = [{"role": "user", "content": f"{instruction}\n\n{text}"}]
    settings = {"sampling": Sampling(temperature=0), "reasoning": "off", "max_tokens": 1000}
    return model.session().generate(chat, **settings, **fields).result()


def reference_curve() -> CostCurve:
    curve, sizes = HeldCurve.guess(0.04, 0.05), np.arange(1, NUM_SIZES + 1)
    costs = np.interp(sizes, list(REFERENCE_COSTS), list(REFERENCE_COSTS.values()))
    curve.logs[:NUM_SIZES] = np.log(0.04 * costs)
    return curve


def copying(model: Model, files: list[Path]) -> None:
    """With AVX2, steps of 5 and of 8 cost about the same for each token, so chance picks the size.

    Tokens a step are therefore also counted at fixed costs, and speed at the machine's own.
    """
    rows, curves = [], {"VNNI's": reference_curve(), "this machine's": model._loaded.cost_curve()}
    for file, (name, curve) in itertools.product(files, curves.items()):
        model._loaded._curve.known = curve
        text = "".join(file.read_text().splitlines(keepends=True)[:60])
        tool = {"tools": [WRITE], "tool_choice": "write"}
        plain = copy(model, "Repeat this file exactly, with no other words.", text)
        call = copy(model, "Write this file out exactly, with the tool.", text, **tool)
        steps, speeds = (
            [result["n_predict"] / result[key] for result in (plain, call)]
            for key in ("n_steps", "t_decode_ms")
        )
        written = "".join(
            json.loads(c["function"]["arguments"])["text"] for c in call["tool_calls"]
        )
        kept = (sum(line in own for line in text.splitlines()) for own in (plain["text"], written))
        shares = (f"{pair[1] / pair[0]:.0%}" for pair in (steps, speeds))
        rows.append(
            [file.name, name, *(f"{n:.2f}" for n in steps), *shares, "{} and {}".format(*kept)]
        )
    tokens = ["tokens a step: a plain copy", "in a call", "share"]
    print_markdown(["60 lines of", "costs", *tokens, "of its tokens/s", "lines copied"], rows)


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
