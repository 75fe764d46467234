"""The routes that list and describe models, in OpenAI's form and in Ollama's. None loads one."""

import asyncio
import contextlib
import json
import math
import os
import subprocess
import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from lookup_cli.base.threads import child_python
from lookup_cli.protocol import ollama_models
from lookup_cli.protocol.errors import ApiError
from lookup_cli.server.http import Receiver, json_response, off_loop, parsed

Json = dict[str, Any]


class Listed(NamedTuple):
    name: str
    path: Path | None  # None if it is not downloaded.
    status: str  # "loaded", "loading" or "unloaded".
    meta: Mapping[str, int]  # As llama-server has it, once the model has been loaded.
    expires: float = math.inf  # When it will be unloaded, as `time.time` counts.


class Listing:
    def __init__(self) -> None:
        self.receiver, self._started = Receiver(), int(time.time())
        self._facts: dict[Path, tuple[object, Json]] = {}  # With the state of the file.
        self._reading = asyncio.Lock()

    def models(self) -> list[Listed]:
        raise NotImplementedError

    def named(self, name: str, *, may_fall_back: bool) -> Listed:
        """Return the model of this name, or with `may_fall_back` any that would answer for it."""
        raise NotImplementedError

    def routes(self) -> list[Route]:
        return [
            *(Route(f"{prefix}/models", self._all) for prefix in ("/v1", "")),
            *(Route(f"{prefix}/models/{{name:path}}", self._one) for prefix in ("/v1", "")),
            Route("/api/version", _version),
            Route("/api/tags", self._tags),
            Route("/api/ps", self._running),
            Route("/api/show", self._show, methods=["POST"]),
            *(Route(path, _refuse, methods=["POST", "DELETE"]) for path in ollama_models.REFUSED),
            Route("/api/blobs/{digest}", _refuse, methods=["POST", "HEAD"]),
        ]

    async def name_in(self, request: Request) -> str:
        async with self.receiver.body_of(request) as content:
            fields = await off_loop(lambda: parsed(content))
        name = fields.get("model") or fields.get("name") if isinstance(fields, dict) else None
        if not isinstance(name, str):
            raise ApiError("must name a model", param="model")
        return name

    async def _all(self, _: Request) -> Response:
        cards = list(map(self._card, self.models()))
        page = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
        return json_response({"object": "list", "data": cards, **page})

    async def _one(self, request: Request) -> Response:
        return json_response(
            self._card(self.named(request.path_params["name"], may_fall_back=False))
        )

    def _card(self, model: Listed) -> Json:
        """It has the fields of OpenAI, vLLM, llama-server and Anthropic alike."""
        size = model.meta.get("n_ctx")
        return {
            "id": model.name,
            "object": "model",
            "created": self._started,
            "owned_by": "lookup",
            "max_model_len": size,
            "meta": dict(model.meta),
            "status": {"value": model.status},
            "type": "model",
            "display_name": model.name,
            "created_at": datetime.fromtimestamp(self._started, UTC).isoformat(),
            "lifecycle": "active",
            "max_input_tokens": size,
        }

    async def _tags(self, _: Request) -> Response:
        found = await self._with_facts(self.models())
        return json_response({"models": [ollama_models.tag(it.name, facts) for it, facts in found]})

    async def _running(self, _: Request) -> Response:
        found = await self._with_facts([it for it in self.models() if it.status == "loaded"])
        models = [ollama_models.running(it.name, facts, it.meta, it.expires) for it, facts in found]
        return json_response({"models": models})

    async def _show(self, request: Request) -> Response:
        model = self.named(await self.name_in(request), may_fall_back=True)
        ((_, facts),) = await self._with_facts([model])
        return json_response(ollama_models.shown(facts))

    async def _with_facts(self, models: Sequence[Listed]) -> list[tuple[Listed, Json]]:
        """A file that cannot be read has no facts. One that is gone keeps those that it had."""
        states = {}
        for path in filter(None, (model.path for model in models)):
            with contextlib.suppress(OSError):
                states[path] = (status := path.stat()).st_ino, status.st_size, status.st_mtime_ns
        async with self._reading:
            known = self._facts
            if new := [it for it in states if it not in known or known[it][0] != states[it]]:
                lines = await off_loop(lambda: _read_facts(new))
                for path, line in zip(new, lines, strict=False):
                    known[path] = states[path], json.loads(line)
        return [(it, known[it.path][1] if it.path in known else {}) for it in models]


def _read_facts(paths: Sequence[Path]) -> list[bytes]:
    """Headers are read in another process, so that a router never holds llama.cpp."""
    command, environment = child_python("lookup_cli.models.facts")
    listed = b"\0".join(map(os.fsencode, paths))
    ended = subprocess.run(command, input=listed, env=environment, capture_output=True, check=False)
    return ended.stdout.splitlines()


async def _version(_: Request) -> Response:
    return json_response({"version": ollama_models.VERSION})


async def _refuse(request: Request) -> Response:
    remedy = ollama_models.REFUSED.get(request.scope["path"], ollama_models.REFUSED["/api/create"])
    raise ApiError(f"no request changes the models here; {remedy}")
