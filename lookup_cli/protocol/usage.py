"""What a request took: OpenAI's `usage`, and llama-server's `timings` and `prompt_progress`."""

from collections import Counter
from collections.abc import Sequence

from lookup_cli.decoding.figures import ratio
from lookup_cli.engine.answer import Answer
from lookup_cli.engine.events import Progress
from lookup_cli.llama.tokenizer import Tokenizer
from lookup_cli.protocol.choices import Choice
from lookup_cli.protocol.host import Host
from lookup_cli.protocol.reply import Json

_LEAST_RUN = 3  # Fewer tokens in a row are in both texts by chance.


def usage_of(choices: Sequence[Choice], num_per_prompt: int, tokenizer: Tokenizer) -> Json:
    firsts = [choice.answer for choice in choices[::num_per_prompt]]  # A prompt counts once.
    num_prompt = sum(answer.n_prompt for answer in firsts)
    num_completion = sum(len(choice.answer.tokens) for choice in choices)
    prediction = choices[0].generation.request.prediction_tokens
    predicted = [] if prediction is None else prediction.tolist()
    num_accepted = sum(
        num_found(predicted, tokenizer.encode_inside(choice.answer.text.encode()).tolist())
        for choice in choices
        if predicted
    )
    return {
        "prompt_tokens": num_prompt,
        "completion_tokens": num_completion,
        "total_tokens": num_prompt + num_completion,
        "prompt_tokens_details": {
            "cached_tokens": num_prompt - sum(answer.n_evaluated for answer in firsts)
        },
        "completion_tokens_details": {
            "reasoning_tokens": sum(choice.num_reasoning_tokens for choice in choices),
            "accepted_prediction_tokens": num_accepted,
            "rejected_prediction_tokens": len(predicted) * len(choices) - num_accepted,
        },
    }


def num_found(predicted: list[int], written: list[int]) -> int:
    """Count the predicted tokens that were written: 1 2 3 9 4 5 6 has six in 1 2 3 4 5 6."""
    size = min(_LEAST_RUN, len(predicted))
    unused = Counter(tuple(written[at : at + size]) for at in range(len(written)))
    found: set[int] = set()
    for at in range(len(predicted) - size + 1):
        if unused[run := tuple(predicted[at : at + size])]:
            unused[run] -= 1
            found.update(range(at, at + size))
    return min(len(found), len(written))


def progress_of(progress: Progress) -> Json:
    counts = {"total": progress.num_prompt, "cache": progress.num_cached}
    return counts | {"processed": progress.num_done, "time_ms": round(1e3 * progress.seconds)}


def figures_of(answer: Answer, host: Host) -> Json:
    """What ends an answer in every API."""
    inexact = {"inexact": cause} if (cause := answer.why_inexact or host.why_inexact) else {}
    return {"timings": _timings_of(answer), **inexact}


def _timings_of(answer: Answer) -> Json:
    timings: Json = {"cache_n": answer.n_prompt - answer.n_evaluated}
    for name, count, seconds in (
        ("prompt", answer.n_evaluated, answer.prompt_seconds),
        ("predicted", len(answer.tokens), answer.decode_seconds),
    ):
        timings |= {
            f"{name}_n": count,
            f"{name}_ms": 1e3 * seconds,
            f"{name}_per_token_ms": ratio(1e3 * seconds, count),
            f"{name}_per_second": ratio(count, seconds),
        }
    figures = answer.figures
    return timings | {"draft_n": figures.num_drafted, "draft_n_accepted": figures.num_accepted}
