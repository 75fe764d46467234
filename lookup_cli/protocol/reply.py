"""One API's side of one request: it maps the body to requests, and their events back."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from lookup_cli.base.errors import ContextOverflowError
from lookup_cli.constraints.validation import why_invalid
from lookup_cli.engine.answer import Answer
from lookup_cli.engine.events import Progress
from lookup_cli.engine.generation import Generation
from lookup_cli.engine.request import Request
from lookup_cli.protocol.bodies import Body
from lookup_cli.protocol.errors import ApiError
from lookup_cli.protocol.host import Host
from lookup_cli.spec.loop import ratio

Json = dict[str, Any]
# One server-sent event. A function stands for one that is slow to make, as by validating a schema.
Frame = str | Callable[[], str]


def frame(data: Json, *, is_named: bool = False) -> str:
    name = f"event: {data['type']}\n" if is_named else ""
    return f"{name}data: {json.dumps(data)}\n\n"


def invalidity_of(answer: Answer, limit: str, stops: str) -> Json:
    """Return why an answer is invalid, with the API's names for what can cut it. This is slow."""
    names, structure = {"length": limit, "stop": stops}, answer.structure
    cause = structure and why_invalid(structure, answer.parts, answer.stop_reason, names)
    return {"invalid": cause} if cause else {}


class Reply:
    STREAM_TYPE = "text/event-stream; charset=utf-8"

    def __init__(self, host: Host, body: Body) -> None:
        self.host, self.body = host, body
        self.generations: list[Generation] = []

    def requests(self, adapt: Callable[[Request], Request] = lambda same: same) -> list[Request]:
        """Return one for each choice, tokenized. This is slow, as are `begin` and `whole`."""
        body = self.body
        try:
            each = [self.host.model.tokenized(adapt(it)) for it in body.requests(self.host)]
        except ContextOverflowError as error:
            error.field = body.NAMES.get(error.field, error.field)
            raise
        # Each of a prompt's choices has the next seed.
        offsets = range(body.num_choices // max(1, len(each)))
        return [request.seeded(offset=offset) for request in each for offset in offsets]

    def begin(self, generations: list[Generation]) -> None:
        self.generations = generations

    def whole(self) -> object:
        raise NotImplementedError

    def opening(self) -> Iterator[Frame]:
        return iter(())

    def news(self) -> Iterator[Frame]:
        """Yield what has come since the last call. A failure is raised."""
        raise NotImplementedError

    def closing(self) -> Iterator[Frame]:
        return iter(())

    def keep_alive(self) -> str:
        return ":\n\n"

    def failure(self, error: ApiError) -> str:
        raise NotImplementedError

    def streamed_refusal(self, error: ApiError) -> str | None:
        """Return a whole stream, for a refusal that this API sends as one."""
        return None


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
    timings |= {"draft_n": figures.num_drafted, "draft_n_accepted": figures.num_accepted}
    return timings | ({"estimated_speedup": gain} if (gain := answer.estimated_speedup) else {})
