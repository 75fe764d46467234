import math
import os
import socket
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from lookup_cli.base.threads import leave
from lookup_cli.cli.command_lines.line import CommandLine
from lookup_cli.cli.options.answers import AnswerOptions
from lookup_cli.cli.options.common import ModelOptions, OutputOptions
from lookup_cli.cli.options.drafting import DraftingOptions
from lookup_cli.cli.options.server import DoorOptions, ManyModels, ServedOptions
from lookup_cli.cli.parsing import Only, Without
from lookup_cli.cli.report.answers import summary_of
from lookup_cli.cli.report.terminal import note, quiet_note
from lookup_cli.corpus.settings import Reading
from lookup_cli.llama.settings import Engine, Sampling
from lookup_cli.server.listening import is_loopback, listen, tls_for, url_of
from lookup_cli.server.request_log import open_log
from lookup_cli.spec.settings import DraftFiles

if TYPE_CHECKING:
    from lookup_cli.engine.answer import Answer
    from lookup_cli.server.guard import Access
    from lookup_cli.server.inlet import Charge, Inlet
    from lookup_cli.server.queries import Served
    from lookup_cli.server.running import Lifecycle


def serve(
    *,
    named: Annotated[
        str | None, Argument(metavar="[MODEL]", help="What -m or -hf would take.")
    ] = None,
    log: Annotated[OutputOptions, Only({"verbose", "log_file"})],
    door: DoorOptions,
    served: ServedOptions,
    many: ManyModels,
    model: ModelOptions,
    answer: Annotated[AnswerOptions, Without({"tools", "tool_choice"})],
    reading: Annotated[Reading, Only({"escape"})],
    files: DraftFiles,
    drafting: DraftingOptions,
    sampling: Sampling,
    engine: Engine,
    line: CommandLine,
) -> None:
    """Serve models over OpenAI's, Anthropic's, Ollama's and llama-server's APIs, and a chat page.

    -m and -hf may be given several times. Without a model, it offers all that `lookup models`
    lists. The answer and sampling flags hold for requests that do not give their own.

    \b
    Example:
      lookup serve -hf HuggingFaceTB/SmolLM2-360M-Instruct -lcd mine.lkc
    """
    from lookup_cli.server.guard import Access
    from lookup_cli.server.inlet import Charge, Inlet

    model = model.with_named(named)
    load = partial(_load, model, served, answer, reading, files, drafting, sampling, engine)
    if inlet := Inlet.of_this_process():
        access = Access(True, inlet.charge.keys)
        leave(_serve_one(*load(inlet.charge, access), inlet, access, ""), in_a_hurry=True)
    if served.log_requests:  # A bad name is refused before any model loads.
        os.close(open_log(served.log_requests))
    keys, origins, hosts, prefix = door.keys(), door.origins(), door.hosts(), door.prefix()
    tls = tls_for(door.ssl_cert_file, door.ssl_key_file)
    with listen(door.host, door.port) as listener:
        access = Access(is_loopback(listener), keys, origins, hosts, prefix, tls, door.has_page)
        url = url_of(listener, has_tls=tls is not None) + prefix
        if not (access.is_loopback or keys):
            note(f"Warning: anyone who reaches {url} can use it. Give --api-key.")
        name = next(iter(served.names), line.section.name if line.section else "")
        charge = Charge(name, keys, line.has_preset_caches, is_routed=False)
        if line.needs_a_router:
            queue = served.max_queue + engine.max_parallel
            status = _route(line, many, charge, queue, listener, access, url)
        else:
            if given := many.changed_flags(ManyModels):
                note(f"{', '.join(given)}: no effect, since one model is served, and stays loaded.")
            status = _serve_one(*load(charge, access), listener, access, url)
    leave(status, in_a_hurry=True)  # All is saved.


def _route(
    line: CommandLine,
    many: ManyModels,
    charge: "Charge",
    max_waiting: int,
    listener: socket.socket,
    access: "Access",
    url: str,
) -> int:
    from lookup_cli.cli.commands.offers import catalog_for
    from lookup_cli.server import running
    from lookup_cli.server.router.pool import Limits
    from lookup_cli.server.router.routes import Router

    catalog = catalog_for(line, many)
    shares = len(catalog.offers) > 1 or line.value_of("dynamic") is None
    charge = charge._replace(shares_caches=shares, is_routed=True)
    margin = many.models_memory_margin << 20
    limits = Limits(many.models_max or math.inf, many.idle_seconds, margin, max_waiting)
    router = Router(catalog, limits, charge, autoloads=many.models_autoload)
    first, *others = (offer.name for offer in catalog.offers)
    subject = f"{first} and {len(others)} more" if len(others) > 3 else ", ".join([first, *others])
    said = f"Serving {subject} at {url}/v1. Each model loads on demand."
    ready = partial(note, said + _page_at(url, access))
    return running.serve(router.app(access), router, listener, access, ready)


def _page_at(url: str, access: "Access") -> str:
    return f" Chat at {url}/" if access.has_page else ""


def _serve_one(
    service: "Served",
    lifecycle: "Lifecycle",
    remark: str,
    source: "socket.socket | Inlet",
    access: "Access",
    url: str,
) -> int:
    from lookup_cli.server import queries, running
    from lookup_cli.server.routes import make_app

    def ready() -> None:
        size, placement = service.model.largest_context, service.model.gguf.backend.placement
        if isinstance(source, socket.socket):
            said = f"Serving {service.name} at {url}/v1, with a context of {size}.{remark}"
            return note(said + _page_at(url, access))
        note(f"Loaded, with a context of {size}.{remark}")
        room = {"gpu_room": placement.spare} if placement.context else {}
        return source.report({"meta": queries.meta(service), "props": props, **room})

    props = None if isinstance(source, socket.socket) else queries.props(service)
    return running.serve(make_app(service, access), lifecycle, source, access, ready)


def _load(
    model: ModelOptions,
    served: ServedOptions,
    answer: AnswerOptions,
    reading: Reading,
    files: DraftFiles,
    drafting: DraftingOptions,
    sampling: Sampling,
    engine: Engine,
    charge: "Charge",
    access: "Access",
) -> tuple["Served", "Lifecycle", str]:
    """Return one model's service, its lifecycle, and what the first line is to say of it."""
    from lookup_cli.engine.loaded_model import LoadedModel
    from lookup_cli.engine.session import Session
    from lookup_cli.llama.header import Header
    from lookup_cli.server.request_log import RequestLog
    from lookup_cli.server.service import Service
    from lookup_cli.server.upkeep import Upkeep
    from lookup_cli.spec.draft_files import for_tokenizer

    (speculation,) = drafting.one("auto").values()
    defaults, template = answer.request(sampling, reading), answer.template(reading)
    continues = None if served.prefill_assistant else False
    defaults = replace(defaults, cache_prompt=served.cache_prompt, continues=continues)
    model.check_for(speculation, files, engine)
    path, name = model.find_or_default(), charge.name or model.hf_repo
    header = Header.read(path) if path.is_file() else None
    if header and (pooling := served.pooling_for(header.pooling)):
        from lookup_cli.llama.encoder import Encoder
        from lookup_cli.protocol.embeddings import EmbeddingHost
        from lookup_cli.server.embedding import EmbeddingService

        encoder = Encoder(path, engine, pooling, header)
        name = name or _name_of(path, encoder.gguf.name)
        host = EmbeddingHost(encoder, name, served.norm, charge.is_routed)
        embedding = EmbeddingService(host, served.max_queue + engine.max_parallel)
        work = "reranks" if pooling == "rank" else "embeds"
        return embedding, embedding, f" It {work}, so no flag for answers or drafts applies."
    speculation = model.prepared(speculation, path, engine)
    loaded = LoadedModel(path, engine, template, is_server=True, speculation=speculation)
    if charge.shares_caches and files.has_caches:
        files = for_tokenizer(files, loaded.tokenizer.vocabulary)
    name = name or _name_of(path, loaded.gguf.name)
    service = Service(
        Session(loaded, speculation, files, background=True, owner=access.tenants[0]),
        defaults,
        name=name,
        max_queue=served.max_queue,
        tenants=access.tenants,
        reasoning_format=served.reasoning_format,
        can_unload=charge.is_routed,
        on_answer=_summarize,
        log=RequestLog(served.log_requests, name, loaded.tokenizer)
        if served.log_requests
        else None,
    )
    drafter = speculation.uses_draft_model and speculation.draft_model
    caches = (files.static, files.dynamic) if speculation.uses("static_cache") else ()
    names = [Path(it).name for it in (drafter, *caches) if it]
    remark = f" It drafts with {' and '.join(names)}." if names else ""
    return service, Upkeep(service, served.save_seconds, exits_if_hung=charge.is_routed), remark


def _name_of(path: Path, own_name: str) -> str:
    """Ollama names its files by their hashes."""
    return path.stem if path.suffix == ".gguf" else own_name


def _summarize(answer: "Answer") -> None:
    quiet_note(summary_of(replace(answer, structure=None).as_json()))
