"""Ollama's routes that run a model: /api/chat, /api/generate, /api/embed and /api/embeddings."""

import json
import time
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field

from cache_formats.support.errors import FieldError
from lookup_cli.engine.generation import Generation
from lookup_cli.engine.request import Request
from lookup_cli.protocol.blocks import AnswerBlock, Blocks, as_object
from lookup_cli.protocol.bodies import Fields, Objects, Stops
from lookup_cli.protocol.chats import Chat, ConversationBody, Toolbox, check_role
from lookup_cli.protocol.embeddings import EmbeddingHost, Passage, Result, Texts, VectorsBody
from lookup_cli.protocol.errors import OLLAMA_PATH, ApiError
from lookup_cli.protocol.host import MAX_MESSAGES, Host
from lookup_cli.protocol.ollama_models import date, keep_seconds
from lookup_cli.protocol.reply import Frame, Json, Reply, figures_of, invalidity_of

# Options with which Ollama loads a model anew. Here the flags and presets decide those things.
_FOR_LOADING = frozenset(
    """num_ctx num_batch num_gpu main_gpu num_thread use_mmap use_mlock numa low_vram f16_kv
    logits_all vocab_only embedding_only num_keep penalize_newline""".split()  # noqa: SIM905
)


class _OllamaFields(Fields):
    keep_alive: float | str | None = None

    @classmethod
    def read(cls, given: object) -> Self:
        """The options are read as fields of the body, whose names they share."""
        options = given.pop("options", None) or {} if isinstance(given, dict) else {}
        if not isinstance(options, dict):
            raise FieldError("options", "is not an object")
        used = {name: value for name, value in options.items() if cls._uses(name)}
        body = super().read(used | given if isinstance(given, dict) else given)
        body.ignore_keys("options", options, *used)
        keep_seconds(body.keep_alive)
        return body

    @classmethod
    def _uses(cls, option: str) -> bool:
        return option not in _FOR_LOADING

    def note_keep_alive(self, host: Host | EmbeddingHost) -> None:
        self.ignore(*["keep_alive"] * (self.keep_alive is not None and not host.can_unload))


class _AnswerBody(_OllamaFields, ConversationBody):
    stream: bool = True
    format: Literal["", "json"] | dict[str, Any] = ""
    num_predict: Annotated[int, Field(ge=-2)] | None = None  # -2 is "until the context is full".
    stop: Stops | None = None

    NAMES: ClassVar[dict[str, str]] = {"max_tokens": "num_predict", "json_schema": "format"}

    @property
    def is_empty(self) -> bool:
        """Whether it only loads the model."""
        raise NotImplementedError

    def engine_fields(self, host: Host) -> dict[str, Any]:
        return super().engine_fields(host) | {
            "max_tokens": self.num_predict and max(self.num_predict, -1),
            "stop": self.stop and list(filter(None, self.stop)),
            "json_schema": {"type": "object"} if self.format == "json" else self.format or None,
        }

    def requests(self, host: Host) -> list[Request]:
        self.note_keep_alive(host)
        return [] if self.is_empty else super().requests(host)


def _entry(message: dict[str, Any]) -> dict[str, Any]:
    """Images become parts, which the usual reader refuses in a question and leaves out before."""
    entry = {"content": "", **{key: value for key, value in message.items() if value is not None}}
    if entry.pop("images", None):
        entry["content"] = [entry["content"], {"type": "image"}]
    return entry | ({"name": name} if (name := entry.pop("tool_name", None)) else {})


class OllamaChatBody(_AnswerBody):
    messages: Annotated[Objects, Field(max_length=MAX_MESSAGES)] = []
    tools: Objects = []

    @property
    def is_empty(self) -> bool:
        return not self.messages

    def chat(self, host: Host) -> Chat:
        for number, message in enumerate(self.messages):
            check_role("messages", number, message)
        return Chat(Toolbox(self, self.tools), list(map(_entry, self.messages)))


class OllamaGenerateBody(_AnswerBody):
    prompt: str = ""
    system: str = ""
    suffix: str = ""
    raw: bool = False
    images: list[Any] = []
    template: str = ""
    context: list[Any] = []

    NAMES: ClassVar[dict[str, str]] = _AnswerBody.NAMES | {"messages": "prompt"}

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix)

    def chat(self, host: Host) -> Chat:
        turns = ("system", self.system), ("user", self.prompt)
        return Chat(
            Toolbox(self, []), [{"role": it, "content": text} for it, text in turns if text]
        )

    def requests(self, host: Host) -> list[Request]:
        refusals = {
            "images": "only text is read",
            "template": "Go templates are not run; send the whole prompt, with raw",
            "context": "no earlier tokens are taken; send the conversation to /api/chat",
        }
        for name, cause in refusals.items():
            if getattr(self, name):
                raise FieldError(name, cause)
        if self.is_empty or not (self.raw or self.suffix or not host.model.forms.source.text):
            return super().requests(host)
        if self.system:
            raise FieldError("system", "needs a chat template, which raw text does not get")
        self.note_keep_alive(host)
        self.ignore(*["think"] * bool(self.think))
        return [self.request(host, {"prompt": self.prompt, "suffix": self.suffix})]


class OllamaReply(Reply):
    STREAM_TYPE = "application/x-ndjson"

    body: _AnswerBody

    def begin(self, generations: list[Generation]) -> None:
        super().begin(generations)
        self._blocks = Blocks(generations[0]) if generations else None
        self._started = time.perf_counter()

    def whole(self) -> Json:
        if not self._blocks:
            return self._ending(self._said())
        for _ in self._blocks.read():
            pass
        blocks = self._blocks.all
        texts = (
            "".join(it.text for it in blocks if it.kind == kind) for kind in ("text", "reasoning")
        )
        said = self._said(next(texts), next(texts), [it for it in blocks if it.kind == "call"])
        return self._ending(said)

    def news(self) -> Iterator[Frame]:
        for change, block in self._blocks.read() if self._blocks else ():
            if change == "grew" and block.kind != "call":
                piece = block.pieces[-1]
                yield _line(self._said(piece) if block.kind == "text" else self._said("", piece))
            elif change == "closed" and block.kind == "call":
                yield _line(self._said(calls=[block]))

    def closing(self) -> Iterator[Frame]:
        yield lambda: _line(self._ending(self._said()))

    def keep_alive(self) -> str:
        return _line(self._said())

    def failure(self, error: ApiError) -> str:
        return _line(error.as_json(OLLAMA_PATH))

    def _said(
        self, text: str = "", reasoning: str = "", calls: list[AnswerBlock] | None = None
    ) -> Json:
        head = {"model": self.host.name, "created_at": date(time.time()), "done": False}
        thinking = {"thinking": reasoning} if reasoning else {}
        if isinstance(self.body, OllamaGenerateBody):
            return head | {"response": text, **thinking}
        # A call is an object here, so one that was cut short would look whole.
        whole = [
            {"id": f"call_{it.id}", "function": {"name": it.name, "arguments": as_object(it.text)}}
            for it in calls or ()
            if not it.is_cut
        ]
        message = {"role": "assistant", "content": text, **thinking}
        return head | {"message": message | ({"tool_calls": whole} if whole else {})}

    def _ending(self, said: Json) -> Json:
        said |= {"done": True, **self.body.caveats}
        if not self._blocks:
            return said | {"done_reason": "load"}  # A router answers a request to unload itself.
        answer = self._blocks.answer
        seconds = {"prompt_eval": answer.prompt_seconds, "eval": answer.decode_seconds, "load": 0}
        seconds["total"] = max(time.perf_counter() - self._started, sum(seconds.values()))
        return {
            **said,
            "done_reason": "stop" if answer.stop_reason in ("eos", "stop") else "length",
            "prompt_eval_count": answer.n_prompt,
            "eval_count": len(answer.tokens),
            **{f"{name}_duration": round(1e9 * it) for name, it in seconds.items()},
            **figures_of(answer, self.host),
            **invalidity_of(answer, "num_predict", "stop"),
        }


def _line(data: Json) -> str:
    return json.dumps(data) + "\n"


class OllamaEmbedBody(_OllamaFields, VectorsBody):
    input: Texts = []
    truncate: bool = True

    @classmethod
    def _uses(cls, option: str) -> bool:
        return False  # Clients send the options for sampling here too.

    def passages(self, host: EmbeddingHost) -> list[Passage]:
        self.note_keep_alive(host)
        self.input = [] if self.input == [""] else self.input  # That only loads the model.
        return super().passages(host)

    def response(self, host: EmbeddingHost, result: Result) -> object:
        return {
            "model": host.name,
            "embeddings": [rows[0] for rows in self.vectors(host, result)],
            "total_duration": round(1e9 * result.seconds),
            "load_duration": 0,
            "prompt_eval_count": result.num_tokens,
            **self.caveats,
        }


class OllamaEmbeddingBody(OllamaEmbedBody):
    """The older route takes one text, and does not normalize its vector."""

    prompt: str = ""

    def passages(self, host: EmbeddingHost) -> list[Passage]:
        if self.input:
            raise FieldError("input", "is a field of /api/embed; this route takes a prompt")
        self.input = [self.prompt]
        self.embd_normalize = -1 if self.embd_normalize is None else self.embd_normalize
        return super().passages(host)

    def response(self, host: EmbeddingHost, result: Result) -> object:
        return {"embedding": next((it[0] for it in self.vectors(host, result)), []), **self.caveats}
