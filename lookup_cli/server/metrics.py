"""One model's figures, for Prometheus."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector

from lookup_cli.engine.answer import Answer

_TOTALS = {
    "prompt_tokens": "Tokens of prompts, the cached ones among them.",
    "cached_tokens": "Tokens of prompts that the KV cache had already.",
    "generated_tokens": "Tokens of answers.",
    "drafted_tokens": "Tokens that were drafted.",
    "accepted_tokens": "Drafted tokens that were right.",
    "steps": "Steps, for each answer that took part.",
    "prompt_seconds": "Time that answers spent on their prompts.",
    "generation_seconds": "Time that answers spent after their prompts.",
}


class Metrics:
    def __init__(self, num_running: Callable[[], int], num_waiting: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._totals = {
            name: Counter(f"lookup_{name}", text, registry=registry)
            for name, text in _TOTALS.items()
        }
        self._answers = Counter(
            "lookup_answers", "Answers, by how they ended.", ["reason"], registry=registry
        )
        self._responses = Counter(
            "lookup_responses", "Responses to requests for answers.", ["status"], registry=registry
        )
        running = Gauge("lookup_requests_running", "Answers under way.", registry=registry)
        running.set_function(num_running)
        waiting = Gauge("lookup_requests_waiting", "Answers in the queue.", registry=registry)
        waiting.set_function(num_waiting)

    def count_response(self, status: int) -> None:
        self._responses.labels(status).inc()

    def count_embedded(self, num_tokens: int, seconds: float) -> None:
        self._totals["prompt_tokens"].inc(num_tokens)
        self._totals["prompt_seconds"].inc(seconds)

    def count_answer(self, answer: Answer, *, has_failed: bool) -> None:
        self._answers.labels("error" if has_failed else answer.stop_reason or "cancelled").inc()
        if not answer.n_evaluated:  # It never left the queue.
            return
        amounts = {
            "prompt_tokens": answer.n_prompt,
            "cached_tokens": answer.n_prompt - answer.n_evaluated,
            "generated_tokens": len(answer.tokens),
            "drafted_tokens": answer.figures.num_drafted,
            "accepted_tokens": answer.figures.num_accepted,
            "steps": answer.figures.num_steps,
            "prompt_seconds": answer.prompt_seconds,
            "generation_seconds": answer.decode_seconds,
        }
        for name, amount in amounts.items():
            self._totals[name].inc(amount)
