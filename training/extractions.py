"""Made-up requests to extract names and numbers from real sentences. No workload has that kind."""

import json
import random
import re
from collections.abc import Iterator, Sequence

_SPANS = re.compile(r"(?<=\w )[A-Z][a-z]+(?: [A-Z][a-z]+)*|\b\d+\b(?: [a-z]{4,}s\b)?|\b[a-z]{8,}\b")
_KEYS = "name title place city subject item year count topic person source kind".split()  # noqa: SIM905


def extractions(paragraphs: Sequence[str], count: int) -> Iterator[tuple[str, str]]:
    """Yield prompts and answers. Most answers keep the order of the text."""
    rng = random.Random(0)
    sentences = [s for text in paragraphs for s in re.split(r"(?<=\.) (?=[A-Z])", text)]
    for _ in range(count):
        start = rng.randrange(len(sentences))
        text = " ".join(sentences[start : start + rng.choice([1, 1, 2])])
        spans = [s for s in _SPANS.findall(text) if rng.random() < (0.25 if s.islower() else 0.75)]
        spans = rng.sample(spans, len(spans)) if rng.random() < 0.25 else spans
        fields = dict(zip(rng.sample(_KEYS, 6), spans, strict=False))
        if rng.random() < 0.2:
            answer = "\n".join(f"- {key}: **{span}**" for key, span in fields.items())
        else:
            answer = json.dumps(fields, indent=rng.choice([None, 2, 2, 4]), ensure_ascii=False)
        if fields:
            yield f"Give the facts in this text as fields.\n\n{text}\nassistant\n", answer
