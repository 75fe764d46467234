"""What a head learns from: a model's own answers, with its hidden states and likeliest tokens."""

import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cache_formats.tables import Tokens
from lookup_cli.api import Model
from lookup_cli.engine.loaded_model import LoadedModel
from lookup_cli.llama.context import Context
from lookup_cli.llama.logits import NodeLogits
from lookup_cli.llama.settings import Engine, Sampling
from lookup_cli.spec.settings import Speculation

TOPICS = Path(__file__).with_name("topics.txt")
NUM_AT_ONCE, MAX_PROMPT, MAX_ANSWER, NUM_LIKELY = 32, 96, 160, 8
_SHARPNESS = 2  # Sampling at a temperature of 0.5 lies between greedy answers and the usual ones.


class Lesson(NamedTuple):
    tokens: Tokens
    features: NDArray[np.float16]  # After each token but the last, scaled to a mean square of 1.
    likely: Tokens  # For each token of the answer: those that the model held likeliest,
    chances: NDArray[np.float32]  # and their probabilities.


def questions(path: Path) -> Iterator[str]:
    """Our topics, and then ever new ones: the model ends a topic's first words in its own way."""
    topics, rng = TOPICS.read_text().splitlines(), random.Random(0)
    yield from topics
    model = Model(path)
    session = model.session(Speculation(spec_type="none"))
    rendered = LoadedModel(path, Engine()).template.render([{"role": "user", "content": "\0"}])
    while True:
        starts = [" ".join(topic.split()[: rng.randint(1, 4)]) for topic in topics]
        prompts = [rendered.partition("\0")[0] + start for start in starts]
        results = session.generate_many(
            prompts,
            parallel=NUM_AT_ONCE,
            max_tokens=24,
            stop=["\n"],
            sampling=Sampling(temperature=1.0, min_p=0.02),
        )
        yield from [start + result["text"] for start, result in zip(starts, results, strict=True)]


def lessons(path: Path, layers: list[int], seconds: float) -> list[Lesson]:
    model, asked, found = LoadedModel(path, Engine()), questions(path), []
    context = Context(model.gguf, Engine(), NUM_AT_ONCE * (MAX_PROMPT + MAX_ANSWER), NUM_AT_ONCE)
    for layer in layers:
        context.expose(layer)
    deadline, rng = time.monotonic() + seconds, np.random.default_rng(0)
    while time.monotonic() < deadline:
        chats = ([{"role": "user", "content": next(asked)}] for _ in range(NUM_AT_ONCE))
        prompts = [model.template.encode(chat)[-MAX_PROMPT:].tolist() for chat in chats]
        found += _answered(context, model.tokenizer.eos, layers, prompts, rng)
    return found


def _answered(
    context: Context, end: int, layers: list[int], texts: list[list[int]], rng: np.random.Generator
) -> list[Lesson]:
    context.clear()
    features: list[list[NDArray[np.float16]]] = [[] for _ in texts]
    tops: list[list[tuple[Tokens, NDArray[np.float32]]]] = [[] for _ in texts]

    def step(rows: list[tuple[int, int]]) -> None:
        """Feed these (text, position), and go on with each text whose last token is among them."""
        is_last = [position + 1 == len(texts[number]) for number, position in rows]
        tokens = [texts[number][position] for number, position in rows]
        logits = context.decode(tokens, [p for _, p in rows], is_last, [[n] for n, _ in rows])
        states = np.hstack([context.exposed(layer, len(rows)) for layer in layers])
        states /= np.sqrt(np.mean(states**2, axis=1, keepdims=True))
        for (number, _), state in zip(rows, states.astype(np.float16), strict=True):
            features[number].append(state)
        numbers = [number for (number, _), last in zip(rows, is_last, strict=True) if last]
        best = NodeLogits(logits, 0).top(range(len(numbers)), NUM_LIKELY)
        for number, likely, chances in zip(numbers, *best, strict=True):
            weights = chances.astype(np.float64) ** _SHARPNESS
            texts[number].append(int(rng.choice(likely, p=weights / weights.sum())))
            tops[number].append((likely, chances))

    for number, text in enumerate(texts):
        step([(number, position) for position in range(len(text))])
    for _ in range(MAX_ANSWER - 1):
        if rows := [(n, len(text) - 1) for n, text in enumerate(texts) if text[-1] != end]:
            step(rows)
    return [
        Lesson(np.array(text, np.int32), np.array(states), *map(np.array, zip(*top, strict=True)))
        for text, states, top in zip(texts, features, tops, strict=True)
    ]
