import os
import re
import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from cache_formats.support.errors import UsageError
from lookup_cli.cli.options.answers import TurnOptions
from lookup_cli.cli.options.common import LogOptions, ModelOptions, TracksGiven
from lookup_cli.cli.options.drafting import DraftFileOptions, DraftingOptions
from lookup_cli.cli.options.engine import CachingEngineOptions, SamplingOptions
from lookup_cli.cli.report.answers import summary_of
from lookup_cli.cli.report.terminal import note, quiet_note
from lookup_cli.corpus.settings import Reading
from lookup_cli.llama.settings import DEFAULT_PARALLEL, MAX_PARALLEL, check_range
from lookup_cli.models.hub import looks_like_a_repository
from lookup_cli.server.listening import DEFAULT_QUEUE

if TYPE_CHECKING:
    from lookup_cli.engine.answer import Answer

_server = partial(Option, rich_help_panel="Server")
_KEY_VARIABLES = ("LOOKUP_API_KEY", "LLAMA_API_KEY", "VLLM_API_KEY")


@dataclass(frozen=True)
class ServerOptions(TracksGiven):
    host: Annotated[str, _server("--host", metavar="ADDRESS")] = "127.0.0.1"
    port: Annotated[int, _server("--port", metavar="N", help="0 takes any that is free.")] = 8080
    parallel: Annotated[
        int, _server("-np", "--parallel", "--max-num-seqs", metavar="N", help="Answers at once.")
    ] = DEFAULT_PARALLEL
    max_queue: Annotated[
        int, _server("--max-queue", metavar="N", help="Answers that may wait beyond those.")
    ] = DEFAULT_QUEUE
    api_keys: Annotated[
        list[str] | None,
        _server("--api-key", metavar="KEY", help="Repeatable. [default: $LOOKUP_API_KEY]"),
    ] = None
    cors_origins: Annotated[
        list[str] | None,
        _server("--cors-origins", metavar="ORIGIN", help="Let a web page in. Repeatable."),
    ] = None
    allowed_hosts: Annotated[
        list[str] | None,
        _server(
            "--allowed-hosts",
            metavar="NAME",
            help="Let in a Host such as host.docker.internal. Repeatable.",
        ),
    ] = None
    alias: Annotated[
        str | None,
        _server("-a", "--alias", "--served-model-name", metavar="NAME", help="The model's name."),
    ] = None
    save_seconds: Annotated[
        float, _server("--save-every", metavar="SECONDS", help="How often -lcd is saved.")
    ] = 30

    def __post_init__(self) -> None:
        check_range("--port", self.port, 0, 65535)
        check_range("-np", 1 if self.chosen_parallel is None else self.parallel, 1, MAX_PARALLEL)
        check_range("--max-queue", self.max_queue, 0, 4096)
        check_range("--save-every", self.save_seconds, 0.01, 86400)

    def keys(self) -> list[str]:
        from_environment = [key for name in _KEY_VARIABLES if (key := os.environ.get(name))]
        keys = _split(self.api_keys or from_environment[:1])
        if not all(re.fullmatch("[!-~]+", key) for key in keys):
            raise UsageError("--api-key: a key is one word of ASCII, and not empty")
        return keys

    def origins(self) -> list[str]:
        origins = [origin.lower().rstrip("/") for origin in _split(self.cors_origins or [])]
        if not all(re.fullmatch(r"\*|[a-z][a-z\d+.-]*://[^/*\s]+", origin) for origin in origins):
            raise UsageError("--cors-origins: write each as http://localhost:3000, or * for all")
        return origins

    @property
    def chosen_parallel(self) -> int | None:
        """To llama-server, -1 is "auto"."""
        return self.parallel if "parallel" in self._given and self.parallel != -1 else None

    def hosts(self) -> list[str]:
        hosts = [host.lower() for host in _split(self.allowed_hosts or [])]
        if not all(re.fullmatch(r"[\w.-]+", host) for host in hosts):
            raise UsageError("--allowed-hosts: write each as host.docker.internal, with no port")
        return hosts


def _split(lists: list[str]) -> list[str]:
    return [word.strip() for listed in lists for word in listed.split(",")]


def serve(
    *,
    named: Annotated[
        str | None, Argument(metavar="[MODEL]", help="What -m or -hf would take.")
    ] = None,
    log: LogOptions,
    server: ServerOptions,
    model: ModelOptions,
    answer: TurnOptions,
    caches: DraftFileOptions,
    drafting: DraftingOptions,
    sampling: SamplingOptions,
    engine: CachingEngineOptions,
) -> None:
    """Serve a model to editors and agents, over OpenAI's, Anthropic's and llama-server's APIs.

    The answer and sampling flags hold for requests that do not give their own.

    \b
    Example:
      lookup serve -hf HuggingFaceTB/SmolLM2-360M-Instruct -lcd mine.lkc
    """
    from lookup_cli.server.listening import is_loopback, listen, url_of

    model, keys, origins = _with_named(model, named), server.keys(), server.origins()
    hosts = server.hosts()
    (speculation,), settings = drafting.one("auto").values(), engine.engine()
    with listen(server.host, server.port) as listener:
        from lookup_cli.engine.loaded_model import LoadedModel
        from lookup_cli.engine.session import Session
        from lookup_cli.jobs.configs import plan_run, prepared
        from lookup_cli.server import running
        from lookup_cli.server.guard import Access
        from lookup_cli.server.service import PROGRESS_SECONDS, Service
        from lookup_cli.spec.draft_files import warn_of_unused

        defaults, template = answer.defaults(sampling.sampling()), answer.template(Reading())
        files, url = caches.files(Reading()), url_of(listener)
        warn_of_unused([speculation], files)
        plan_run(speculation, None, settings)
        if not (is_loopback(listener) or keys):
            note(f"Warning: anyone who reaches {url} can use it. Give --api-key.")
        path = model.find_or_default()
        speculation = prepared(speculation, path, settings, offline=model.offline)
        loaded = LoadedModel(path, settings, template)
        loaded.fix_context()
        access = Access(is_loopback(listener), keys, origins, hosts)
        service = Service(
            Session(loaded, speculation, files, waits=False, owner=access.tenants[0]),
            defaults,
            name=server.alias or model.hf_repo or _name_of(path, loaded.gguf.name),
            parallel=server.chosen_parallel,
            max_queue=server.max_queue,
            tenants=access.tenants,
            on_answer=partial(
                _summarize, 0 if log.verbose or sys.stderr.isatty() else PROGRESS_SECONDS
            ),
        )
        ready = f"Serving {service.name} at {url}/v1, with a context of {loaded.largest_context}."
        if speculation.uses_draft_model and speculation.draft_model:
            ready += f" It drafts with {Path(speculation.draft_model).name}."
        status = running.serve(service, listener, access, server.save_seconds, lambda: note(ready))
    os._exit(status)  # All is saved. Python's own exit would wait for the step under way.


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
