import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from cache_formats.support.errors import UsageError
from lookup_cli.base.settings import Settings, setting
from lookup_cli.base.threads import leave
from lookup_cli.cli.options.answers import AnswerOptions
from lookup_cli.cli.options.common import ModelOptions, OutputOptions
from lookup_cli.cli.options.drafting import DraftingOptions
from lookup_cli.cli.parsing import Only, Without
from lookup_cli.cli.report.answers import summary_of
from lookup_cli.cli.report.terminal import note, quiet_note
from lookup_cli.corpus.settings import Input, Reading
from lookup_cli.llama.settings import Engine, Sampling
from lookup_cli.models.hub import looks_like_a_repository
from lookup_cli.server.listening import DEFAULT_QUEUE, is_loopback, listen, tls_for, url_of
from lookup_cli.spec.settings import DraftFiles

if TYPE_CHECKING:
    from lookup_cli.engine.answer import Answer

_KEY_VARIABLES = ("LOOKUP_API_KEY", "LLAMA_API_KEY", "VLLM_API_KEY")
_MAX_KEY_BYTES = 1 << 20


@dataclass(frozen=True)
class ServerOptions(Settings):
    PANEL = "Server"

    host: str = setting("--host", "", "127.0.0.1", metavar="ADDRESS")
    port: int = setting("--port", "0 takes any that is free.", 8080, bounds=(0, 65535))
    max_queue: int = setting(
        "--max-queue", "Answers that may wait beyond -np.", DEFAULT_QUEUE, bounds=(0, 4096)
    )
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
    alias: str | None = setting(
        "-a --alias --served-model-name", "The model's name.", metavar="NAME"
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
        origins = [
            it for it in origins if it != "localhost"
        ]  # To llama-server, its own page alone.
        if not all(re.fullmatch(r"\*|[a-z][a-z\d+.-]*://[^/*\s]+", origin) for origin in origins):
            raise UsageError("--cors-origins: write each as http://localhost:3000, or * for all")
        return origins

    def hosts(self) -> list[str]:
        hosts = [host.lower() for host in _split(self.allowed_hosts)]
        if not all(re.fullmatch(r"[\w.-]+", host) for host in hosts):
            raise UsageError("--allowed-hosts: write each as host.docker.internal, with no port")
        return hosts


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


def serve(
    *,
    named: Annotated[
        str | None, Argument(metavar="[MODEL]", help="What -m or -hf would take.")
    ] = None,
    log: Annotated[OutputOptions, Only({"verbose", "log_file"})],
    server: ServerOptions,
    model: ModelOptions,
    answer: Annotated[AnswerOptions, Without({"tools", "tool_choice"})],
    reading: Annotated[Reading, Only({"escape"})],
    files: DraftFiles,
    drafting: DraftingOptions,
    sampling: Sampling,
    engine: Engine,
) -> None:
    """Serve a model to editors and agents, over OpenAI's, Anthropic's and llama-server's APIs.

    The answer and sampling flags hold for requests that do not give their own.

    \b
    Example:
      lookup serve -hf HuggingFaceTB/SmolLM2-360M-Instruct -lcd mine.lkc
    """

    model, keys, origins = _with_named(model, named), server.keys(), server.origins()
    hosts, prefix = server.hosts(), server.prefix()
    tls = tls_for(server.ssl_cert_file, server.ssl_key_file)
    (speculation,) = drafting.one("auto").values()
    with listen(server.host, server.port) as listener:
        from lookup_cli.engine.loaded_model import LoadedModel
        from lookup_cli.engine.session import Session
        from lookup_cli.server import running
        from lookup_cli.server.guard import Access
        from lookup_cli.server.service import PROGRESS_SECONDS, Service

        defaults, template = answer.request(sampling, reading), answer.template(reading)
        continues = None if server.prefill_assistant else False
        defaults = replace(defaults, cache_prompt=server.cache_prompt, continues=continues)
        url = url_of(listener, has_tls=tls is not None) + prefix
        if not (is_loopback(listener) or keys):
            note(f"Warning: anyone who reaches {url} can use it. Give --api-key.")
        path, speculation = model.find_for(speculation, files, engine)
        loaded = LoadedModel(path, engine, template, is_server=True, speculation=speculation)
        access = Access(is_loopback(listener), keys, origins, hosts, prefix, tls)
        service = Service(
            Session(loaded, speculation, files, background=True, owner=access.tenants[0]),
            defaults,
            name=(server.alias or "").partition(",")[0]
            or model.hf_repo
            or _name_of(path, loaded.gguf.name),
            max_queue=server.max_queue,
            tenants=access.tenants,
            reasoning_format=server.reasoning_format,
            on_answer=partial(
                _summarize, 0 if log.verbose or sys.stderr.isatty() else PROGRESS_SECONDS
            ),
        )
        ready = f"Serving {service.name} at {url}/v1, with a context of {loaded.largest_context}."
        if speculation.uses_draft_model and speculation.draft_model:
            ready += f" It drafts with {Path(speculation.draft_model).name}."
        status = running.serve(service, listener, access, server.save_seconds, lambda: note(ready))
    leave(status, in_a_hurry=True)  # All is saved.


def _with_named(model: ModelOptions, named: str | None) -> ModelOptions:
    if named is None:
        return model
    if model.model or model.hf_repo:
        raise UsageError(f"{named}: has no flag, and -m or -hf names the model already")
    if looks_like_a_repository(named):
        return replace(model, hf_repo=named)
    return replace(model, model=Path(named))


def _name_of(path: Path, own_name: str) -> str:
    """Ollama names its files by their hashes."""
    return path.stem if path.suffix == ".gguf" else own_name


def _summarize(least_seconds: float, answer: "Answer") -> None:
    """A log that has shown a prompt's progress shows its end too."""
    if answer.prompt_seconds >= least_seconds:
        quiet_note(summary_of(replace(answer, structure=None).as_json()))
