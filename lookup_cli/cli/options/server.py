"""The options of `serve`: its one door, its models together, and each model."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cache_formats.support.errors import UsageError
from lookup_cli.base.settings import Settings, setting
from lookup_cli.corpus.settings import Input
from lookup_cli.llama.settings import POOLINGS
from lookup_cli.server.listening import DEFAULT_QUEUE

_KEY_VARIABLES = ("LOOKUP_API_KEY", "LLAMA_API_KEY", "VLLM_API_KEY")
_MAX_KEY_BYTES = 1 << 20


@dataclass(frozen=True)
class DoorOptions(Settings):
    PANEL = "Server"

    host: str = setting("--host", "", "127.0.0.1", metavar="ADDRESS")
    port: int = setting("--port", "0 takes any that is free.", 8080, bounds=(0, 65535))
    api_keys: tuple[str, ...] = setting("--api-key", "", (), usual="$LOOKUP_API_KEY", metavar="KEY")
    api_key_files: tuple[Path, ...] = setting("--api-key-file", "A key on each line.", ())
    ssl_cert_file: Path | None = setting("--ssl-cert-file", "Speak HTTPS, with this certificate.")
    ssl_key_file: Path | None = setting("--ssl-key-file", "Its key.")
    api_prefix: str = setting("--api-prefix", "What every route begins with.", "", metavar="PATH")
    cors_origins: tuple[str, ...] = setting(
        "--cors-origins", "Let a web page in.", (), metavar="ORIGIN"
    )
    allowed_hosts: tuple[str, ...] = setting(
        "--allowed-hosts", "Let in a Host such as host.docker.internal.", (), metavar="NAME"
    )
    has_page: bool = setting("--ui/--no-ui --webui/--no-webui", "Serve a chat page at /.", True)

    def keys(self) -> list[str]:
        from_environment = [key for name in _KEY_VARIABLES if (key := os.environ.get(name))]
        keys = _checked("--api-key", _split(self.api_keys or from_environment[:1]))
        return [*keys, *(key for path in self.api_key_files for key in _keys_in(path))]

    def prefix(self) -> str:
        if not re.fullmatch(r"(/[\w.~-]+)*/?", self.api_prefix, re.ASCII):
            raise UsageError("--api-prefix: write it as /llm")
        return self.api_prefix.rstrip("/")

    def origins(self) -> list[str]:
        origins = [origin.lower().rstrip("/") for origin in _split(self.cors_origins)]
        # To llama-server, "localhost" means its own page alone.
        origins = [it for it in origins if it != "localhost"]
        if not all(re.fullmatch(r"\*|[a-z][a-z\d+.-]*://[^/*\s]+", origin) for origin in origins):
            raise UsageError("--cors-origins: write each as http://localhost:3000, or * for all")
        return origins

    def hosts(self) -> list[str]:
        hosts = [host.lower() for host in _split(self.allowed_hosts)]
        if not all(re.fullmatch(r"[\w.-]+", host) for host in hosts):
            raise UsageError("--allowed-hosts: write each as host.docker.internal, with no port")
        return hosts


@dataclass(frozen=True)
class ManyModels(Settings):
    PANEL = "Many models"

    models_dir: Path | None = setting("--models-dir", "Offer the models in it.", metavar="DIR")
    models_preset: Path | None = setting("--models-preset", "Offer the models of an .ini file.")
    models_max: int = setting(
        "--models-max", "Most models loaded at once. 0 is any number.", 4, bounds=(0, 4096)
    )
    models_memory_margin: int = setting(
        "--models-memory-margin",
        "Idle models leave until a new one's weights and this much are free.",
        1024,
        metavar="MIB",
        bounds=(0, 1 << 30),
    )
    models_autoload: bool = setting(
        "--models-autoload/--no-models-autoload", "Load a model when a request names it.", True
    )
    sleep_idle_seconds: float = setting(
        "--sleep-idle-seconds",
        "Unload a model that has been idle for so long. -1 is never.",
        -1,
        metavar="SECONDS",
        bounds=(-1, 1 << 30),
    )

    @property
    def idle_seconds(self) -> float:
        return math.inf if self.sleep_idle_seconds < 0 else self.sleep_idle_seconds


@dataclass(frozen=True)
class ServedOptions(Settings):
    PANEL = "Server"

    max_queue: int = setting(
        "--max-queue", "Answers that may wait beyond -np.", DEFAULT_QUEUE, bounds=(0, 4096)
    )
    alias: str | None = setting(
        "-a --alias --served-model-name", "The model's name.", metavar="NAME"
    )
    log_requests: Path | None = setting(
        "--log-requests", "Keep requests and answers in this file, for `stats` and `create`."
    )
    save_seconds: float = setting(
        "--save-every", "How often -lcd is saved.", 30, metavar="SECONDS", bounds=(0.01, 86400)
    )
    reasoning_format: str = setting(
        "--reasoning-format",
        "none leaves reasoning in a chat completion's content. deepseek-legacy gives it twice.",
        "auto",
        metavar="FORMAT",
        choices=("auto", "deepseek", "deepseek-legacy", "none"),
    )
    cache_prompt: bool = setting("--cache-prompt/--no-cache-prompt", "Reuse cached prefixes.", True)
    prefill_assistant: bool = setting(
        "--prefill-assistant/--no-prefill-assistant",
        "Continue a last message of the assistant's.",
        True,
    )

    embeds: bool | None = setting(
        "--embeddings/--no-embeddings --embedding",
        "Give embeddings, and no answers.",
        usual="as the model's file says",
    )
    reranks: bool = setting("--rerank --reranking", "The same as --pooling rank.", False)
    pooling: str | None = setting(
        "--pooling", "How tokens become one vector.", usual="the model's own", choices=POOLINGS
    )
    norm: int = setting(
        "--embd-normalize",
        "The p of the norm that a vector is divided by. -1 is none, and 0 scales it to 16 bits.",
        2,
        bounds=(-1, 64),
    )

    @property
    def names(self) -> list[str]:
        return list(filter(None, _split([self.alias or ""])))

    def pooling_for(self, own: str | None) -> str | None:
        """Return how a model with this pooling of its own embeds, or None if it generates."""
        if self.reranks and self.pooling not in (None, "rank"):
            raise UsageError(f"--rerank clashes with --pooling {self.pooling}")
        chosen = "rank" if self.reranks else self.pooling
        if self.embeds is False:
            if chosen:
                raise UsageError("--no-embeddings clashes with --pooling and --rerank")
            return None
        if self.embeds and not (chosen or own):
            raise UsageError(
                "--embeddings: the model names no pooling; give --pooling mean or last"
            )
        return chosen or own


# These hold for a whole server, and cannot differ by model.
DOOR_SETTINGS = frozenset({*DoorOptions.settings(), *ManyModels.settings(), "log_file"})


def _keys_in(path: Path) -> list[str]:
    from lookup_cli.corpus.text import read_small_text

    lines = map(str.strip, read_small_text(Input(path), _MAX_KEY_BYTES).decode().splitlines())
    if not (keys := [line for line in lines if line and not line.startswith("#")]):
        raise UsageError(f"{path}: holds no key, and the server would be open to all")
    return _checked(path, keys)


def _checked(source: object, keys: list[str]) -> list[str]:
    if not all(re.fullmatch("[!-~]+", key) for key in keys):
        raise UsageError(f"{source}: a key is one word of ASCII, and not empty")
    return keys


def _split(lists: Sequence[str]) -> list[str]:
    return [word.strip() for listed in lists for word in listed.split(",")]
