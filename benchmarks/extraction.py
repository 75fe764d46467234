"""Twenty records to JSON under one schema, each with no history: `auto` beside plain decoding."""

import json
import random
from collections import Counter

import jsonschema
from harness import arguments, print_machine, print_markdown

from lookup_cli.api import Model
from lookup_cli.llama.settings import Sampling
from lookup_cli.spec.settings import Speculation

TEXT = {"type": "string", "maxLength": 30}
FIELDS = {
    "customer_name": TEXT,
    "home_city": TEXT,
    "item_ordered": TEXT,
    "quantity": {"type": "integer"},
}
SCHEMA = {
    "type": "object",
    "properties": FIELDS,
    "required": list(FIELDS),
    "additionalProperties": False,
}
GREEDY = Sampling(temperature=0)


def notes() -> list[str]:
    rng = random.Random(0)
    words = (
        ["Ada", "Bruno", "Chen", "Dana", "Emil", "Farah", "Goran"],
        ["Marsh", "Okafor", "Lindqvist", "Rossi", "Tanaka"],
        ["Oslo", "Lisbon", "Leeds", "Graz", "Porto", "Ghent"],
        ["inner tubes", "brake pads", "saddles", "chains", "lamps"],
    )
    form = "{} {} rang from {} and would like {count} {} by Friday."
    return [form.format(*map(rng.choice, words), count=rng.randint(2, 40)) for _ in range(20)]


def main() -> None:
    model = Model(arguments(__doc__, "HuggingFaceTB/SmolLM2-360M-Instruct").parse_args().model)
    print_machine()
    plain, auto = Speculation(spec_type="none"), Speculation()
    model.session().generate(
        "a " * 20, max_tokens=8, json_schema=SCHEMA
    ).result()  # Load the kernels.
    ways = {"plain, no schema": (plain, None), "plain": (plain, SCHEMA), "`auto`": (auto, SCHEMA)}
    totals = {name: Counter[str]() for name in ways}
    for number, note in enumerate(notes()):
        messages = [{"role": "user", "content": f"Extract the order as JSON.\n\n{note}"}]
        results = {
            name: model.session(way)
            .generate(
                messages, json_schema=schema, sampling=GREEDY, max_tokens=120 if schema else 45
            )
            .result()
            for name, (way, schema) in list(ways.items())[:: -1 if number % 2 else 1]
        }
        jsonschema.validate(json.loads(results["plain"]["text"]), SCHEMA)
        if results["`auto`"]["tokens"] != results["plain"]["tokens"]:
            raise SystemExit(f"auto differs from plain on: {note}")
        for name, result in results.items():
            totals[name].update(
                {key: result[key] for key in ("n_predict", "n_steps", "t_decode_ms")}
            )
    rows = (
        [
            name,
            f"{1e3 * t['n_predict'] / t['t_decode_ms']:.1f}",
            f"{t['t_decode_ms'] / t['n_steps']:.2f}",
            f"{t['n_predict'] / t['n_steps']:.2f}",
        ]
        for name, t in totals.items()
    )
    print_markdown(["", "tokens/s", "ms a step", "tokens a step"], rows)


if __name__ == "__main__":
    main()
