"""The kinds of prompt, from a folder with spec_bench.jsonl and rewrite.jsonl."""

import json
import random
from pathlib import Path
from typing import Any

_CATEGORIES = {
    "maths": ("math_reasoning",),
    "reasoning": ("reasoning", "stem"),
    "summaries": ("summarization",),
    "passages": ("rag",),
    "questions": ("qa",),
}
_TEXT = {"type": "string", "maxLength": 30}
_FIELDS = dict.fromkeys(("customer_name", "home_city", "item_ordered"), _TEXT)
_FIELDS["quantity"] = {"type": "integer"}
_ORDER = {"properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}


def prompts_of(folder: Path, kind: str) -> list[str]:
    """Spec-Bench's own conversations are easy to guess, so those are ours."""
    if kind == "conversation":
        return Path(__file__).with_name("requests.txt").read_text().splitlines()
    if kind == "rewriting":
        return [record["prompt"] for record in records_of(folder / "rewrite.jsonl")]
    records = records_of(folder / "spec_bench.jsonl")
    return [record["turns"][0] for record in records if record["category"] in _CATEGORIES[kind]]


def records_of(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def program_in(prompt: str) -> str:
    return prompt.partition("<code>")[2].partition("</code>")[0]


def extraction(number: int) -> dict[str, Any]:
    """Return a request to turn a made-up note into JSON, under a schema."""
    rng = random.Random(number)
    words = (
        ["Ada", "Bruno", "Chen", "Dana", "Emil", "Farah", "Goran"],
        ["Marsh", "Okafor", "Lindqvist", "Rossi", "Tanaka"],
        ["Oslo", "Lisbon", "Leeds", "Graz", "Porto", "Ghent"],
        range(2, 41),
        ["inner tubes", "brake pads", "saddles", "chains", "lamps"],
    )
    note = "{} {} rang from {} and would like {} {} by Friday.".format(*map(rng.choice, words))
    message = {"role": "user", "content": f"Extract the order as JSON.\n\n{note}"}
    return {"messages": [message], "json_schema": {"type": "object", **_ORDER}}
