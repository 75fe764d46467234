"""How well a program is drafted when an agent copies it into a call's JSON, and plainly.

With AVX2, steps of 5 and of 8 cost about the same for each token, so chance picks the size. The
drafts are therefore planned by modelled costs, those of AVX-512 VNNI.
"""

from pathlib import Path

import numpy as np

from benchmarks.harness import arguments, print_markdown
from benchmarks.prompts import program_in, prompts_of
from lookup_cli.engine.loaded_model import LoadedModel
from lookup_cli.engine.request_fields import parse_request
from lookup_cli.engine.session import Session
from lookup_cli.llama.settings import Engine, Sampling
from lookup_cli.spec.settings import DraftFiles, Speculation

# Plain steps by a step's tokens, with memory of 28 GB/s. Past 16, in proportion.
COSTS = {1: 1.0, 2: 1.01, 4: 1.05, 8: 1.28, 16: 2.30, 64: 9.2}
TEXT = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
WRITE = {"name": "write", "description": "Write a file with this text.", "parameters": TEXT}
WAYS = {
    "Repeat this file exactly, with no other words.": {},
    "Write this file out exactly, with the tool.": {"tools": [WRITE], "tool_choice": "write"},
}


def seconds(size: int, _is_draft: bool) -> float:
    return 0.04 * float(np.interp(size, list(COSTS), list(COSTS.values())))


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("prompts", type=Path, help="has rewrite.jsonl")
    parser.add_argument("--limit", type=int, default=2, help="programs")
    options, rows = parser.parse_args(), []
    model = LoadedModel(options.model, Engine(), modelled=seconds)
    settings = {"sampling": Sampling(temperature=0), "reasoning": "off", "max_tokens": 200}
    for number, prompt in enumerate(prompts_of(options.prompts, "rewriting")[: options.limit], 1):
        rates = []
        for instruction, fields in WAYS.items():
            chat = [{"role": "user", "content": f"{instruction}\n\n{program_in(prompt)}"}]
            request = parse_request({"prompt": chat, **settings, **fields})
            answer = Session(model, Speculation(), DraftFiles()).generate(request).finish()
            rates.append(len(answer.tokens) / answer.figures.num_steps)
        rows.append([number, *(f"{rate:.2f}" for rate in rates), f"{rates[1] / rates[0]:.0%}"])
    print_markdown(["program", "tokens a step: a plain copy", "in a call", "share"], rows)


if __name__ == "__main__":
    main()
