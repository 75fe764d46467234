"""`make test-gpu`: ggml's Vulkan backend on Mesa's software device, which is offered as two GPUs."""

import json
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.clients import running
from benchmarks.harness import SOFTWARE_GPUS, peer_path
from lookup_cli.engine.request import Request
from lookup_cli.engine.session import Session
from lookup_cli.kernels.ggml import hook
from lookup_cli.kernels.ggml.library import Op
from lookup_cli.kernels.survey import is_on_the_cpu
from lookup_cli.llama.context import Context
from lookup_cli.llama.gguf_model import GgufModel
from lookup_cli.llama.gpus.devices import Device, gpus
from lookup_cli.llama.native_context import ggml, graph_nodes
from lookup_cli.llama.settings import Engine
from lookup_cli.models.hub import fetch_model
from lookup_cli.spec.settings import PLAIN, DraftFiles
from tests.rig import tiny_heads
from tests.rig.architectures import PROMPTS, SAMPLING, Drafter, begin, fresh, scored
from tests.rig.basics import steady_model
from tests.rig.buffers import left_at_exit, library_of
from tests.rig.servers import CHAT, Server, until, user
from tests.rig.stepping import stepping
from tests.rig.tiny_models import Shape, write_lora, write_model

os.environ |= SOFTWARE_GPUS
ONE = {"devices": "Vulkan0", "threads": 1}
PLACEMENTS = {
    "whole": ("llama", ONE),
    "partial": ("llama", ONE | {"gpu_layers": 2}),
    "partial, llama.cpp's kernels": ("llama", ONE | {"gpu_layers": 2, "kernels": "llama"}),
    "partial, Q8_0 cache": (
        "llama",
        ONE | {"gpu_layers": 2, "cache_type_k": "q8_0", "cache_type_v": "q8_0"},
    ),
    "only for prompts": ("llama", ONE | {"gpu_layers": 0, "mmap": False}),
    "cache on the CPU": ("llama", ONE | {"kv_offload": False}),
    "two GPUs": ("llama", {"devices": "Vulkan0,Vulkan1", "tensor_split": "1,2", "threads": 1}),
    "an adapter": ("llama", ONE | {"gpu_layers": 2, "lora": "lora.gguf"}),
    "experts": ("qwen3moe", ONE),
    "experts on the CPU": ("gpt-oss", ONE | {"cpu_moe": True}),
    "hybrid": ("qwen35", ONE),
    "partial hybrid": ("qwen35", ONE | {"gpu_layers": 2}),
    "hybrid with its state on the CPU": ("qwen35", ONE | {"kv_offload": False}),
    "sliding window": ("gemma3", ONE | {"gpu_layers": 2}),
}
NEAR_TIE = 0.05  # Of log probabilities.


def assert_alike(found, expected):
    """Sampled answers may part, but only where the two sides' probabilities are nearly the same."""
    assert len(found) == len(expected)
    for (token, scores), (other, wanted) in zip(found, expected, strict=True):
        assert [p for _, p in scores.top] == pytest.approx([p for _, p in wanted.top], abs=NEAR_TIE)
        if token != other:
            return


@pytest.mark.parametrize("name", PLACEMENTS)
def test_drafts_batches_and_the_prompt_cache_give_the_plain_answer(name):
    architecture, settings = PLACEMENTS[name]
    path = write_model("a.gguf", architecture, padding=1)
    write_lora("lora.gguf", {f"blk.{layer}.attn_v": (64, 64) for layer in range(2)})
    engine = Engine(**settings, parallel=3, ubatch_size=64, prompt_cache="cache")
    model = steady_model(path, engine)
    assert model.gguf.backend.placement.uses_gpu
    plain = [fresh(model, prompt)[0] for prompt in PROMPTS]
    cpus = {
        key: settings[key] for key in ("lora", "cache_type_k", "cache_type_v") if key in settings
    }
    assert_alike(plain[0], fresh(steady_model(path, Engine(gpu_layers=0, **cpus)), PROMPTS[0])[0])
    truths = [[token for token, _ in answer] for answer in plain]
    for has_branches in (False, True):
        found, answer = fresh(model, PROMPTS[1], Drafter(truths[1], has_branches=has_branches))
        assert_alike(found, plain[1])
        assert answer.figures.num_accepted >= 3 and "GPU" in answer.why_inexact

    model.reserve_parallel(len(PROMPTS))
    with stepping(model) as stepper:
        drafters = (Drafter(truth, has_branches=True) for truth in truths)
        batch = [begin(model, *pair) for pair in zip(PROMPTS, drafters, strict=True)]
        stepper.until_done(*batch)
    assert max(map(len, stepper.batches)) == len(PROMPTS)
    for generation, expected in zip(batch, plain, strict=True):
        assert_alike(scored(generation), expected)

    model.disk.flush()
    found, answer = fresh(steady_model(path, engine), PROMPTS[0])
    assert_alike(found, plain[0])
    assert answer.n_evaluated < 40


def test_the_prompt_cache_tells_placements_apart():
    path = write_model("a.gguf", "llama")
    for more in ({}, {"gpu_layers": 2}, {"gpu_layers": 2, "op_offload": False}, {"kv_offload": False},
                 {"override_tensors": "ffn=CPU"}, {"devices": "none"}):  # fmt: skip
        model = steady_model(path, Engine(**ONE | more, prompt_cache="cache"))
        assert fresh(model, PROMPTS[0])[1].n_evaluated == len(PROMPTS[0])
        model.disk.flush()


@pytest.mark.parametrize(
    ("architecture", "more"), [("llama", {"gpu_layers": 2}), ("qwen3moe", {"cpu_moe": True})]
)
def test_the_cpus_weights_run_on_our_kernels_and_on_the_gpu_for_a_prompt(architecture, more):
    engine = Engine(**ONE | more)
    context = Context(GgufModel(write_model("a.gguf", architecture), engine), engine, 256, 1)

    def products(size):
        nodes = graph_nodes(context.handle, size, size)
        return [
            it
            for it in nodes
            if it.op in (Op.MUL_MAT, Op.MUL_MAT_ID) and b"blk." in it.source(0).name
        ]

    on_the_cpu = [node for node in products(8) if is_on_the_cpu(ggml, node.source(0))]
    assert len(on_the_cpu) >= 6 and all(map(hook.runs, on_the_cpu))
    uploaded = [node.source(0).name for node in products(64) if b"#" in node.source(0).name]
    assert len(uploaded) == len(on_the_cpu)


def test_many_prompts_are_scored_at_once():
    """Together they want more rows of logits than a GPU's context has."""
    model = steady_model(write_model("a.gguf", "llama"), Engine(**ONE, parallel=4))
    model.reserve_parallel(4)
    session, request = (
        Session(model, PLAIN, DraftFiles()),
        Request(
            prompt=PROMPTS[0], max_tokens=1, scores_prompt=True, num_logprobs=0, sampling=SAMPLING
        ),
    )
    with stepping(model) as stepper:
        batch = [session.generate(request) for _ in range(4)]
        for generation in batch:
            generation.start()
        stepper.until_done(*batch)
    assert len({tuple(generation.finish().tokens) for generation in batch}) == 1


@pytest.mark.parametrize(
    ("pair", "flags"),
    [
        ("draft-model", "-ctkd q8_0"),
        ("draft-model", "-devd none"),
        ("eagle3 borrowing", "-ngld 0"),
        ("eagle3 borrowing", "-ngl 2"),
        ("mtp hybrid", ""),
        ("mtp assistant", ""),
        ("dflash", "-ngl 2"),
    ],
)
def test_draft_models_and_heads(lookup, pair, flags):
    if pair == "draft-model":
        main, drafter, way = write_model("a.gguf", "llama"), "a.gguf", pair
    else:
        (main, drafter), way = tiny_heads.PAIRS[pair](), f"draft-{pair.split()[0]}"
    line = ["-m", main, *["-md", drafter] * bool(drafter), "--spec-type", way, "--draft-p-min", 0]
    outcome = lookup(
        *line,
        *flags.split(),
        "-dev",
        "Vulkan0",
        "-p",
        "abcabc",
        "-n",
        30,
        "--temp",
        0,
        "--check",
        "--json",
    )
    result = json.loads(outcome.out)
    assert result["n_drafted"] >= 20 and "Vulkan0 has" in outcome.err
    assert result["check"]["identical"] or result["check"]["logit_gap"] < NEAR_TIE


def test_the_server():
    with Server(
        "-m", write_model("a.gguf", "qwen3moe"), "-ncmoe", 1, "-sm", "none", "-mg", 1
    ) as server:
        body = {"messages": user("abc" * 20), "max_tokens": 12, "temperature": 0, "n": 2}
        reply = server.http.post(CHAT, json=body).json()
        assert reply["usage"]["completion_tokens"] > 2 and "GPU" in reply["inexact"]
        status, log = server.stop()
    assert status == 0
    assert re.search(
        r"Vulkan1 has 3 of 3 layers \(.*CPU has the experts of 1 layer", " ".join(log.split())
    )


@pytest.mark.parametrize("way", ["script", "serve", "generate -p a -n 3 --spec-type none"])
def test_no_buffer_is_left_at_exit(way):
    status, num_made, num_left = left_at_exit(way, write_model("a.gguf", "llama"))
    assert (status, num_left) == (0, 0) and num_made


def test_devices_are_listed_and_checked(lookup):
    assert re.match(
        r"Available devices:\n  Vulkan0: llvmpipe .* MiB free\)\n", lookup("--list-devices").out
    )
    line = ("-m", write_model("a.gguf", "llama"), "-p", "a")
    lookup(*line, "-dev", "CUDA0").assert_refused("CUDA0", "Vulkan0, Vulkan1", status=2)
    lookup(*line, "-dev", "Vulkan0", "-ot", "ffn=Vulkan1").assert_refused(
        "-ot", "Vulkan1", status=2
    )
    lookup(*line, "-sm", "none", "-mg", 2).assert_refused("-mg 2", status=2)
    assert lookup(*line, "-n", 2, "-ngl", 0, "--json").json["inexact"] is None


def placement_in(log):
    """Read the last load of a model in llama.cpp's log."""
    log = log[log.rindex("loading model tensors") :]
    return {
        "layers": re.findall(r"layer +\d+ assigned to device (\w+)", log),
        "moved": re.findall(
            r"tensor (\S+) .* buffer type overridden to (CPU|Vulkan\d|Vulkan_Host)", log
        ),
        "MiB": re.findall(r"(Vulkan\d) model buffer size = +([\d.]+)", log),
        "cells": re.findall(r"n_ctx += (\d+)", log)[-1],
        "cache": sorted(dict(re.findall(r"(\w+) KV buffer size = +([\d.]+)", log)).items()),
    }


# The software device's memory is the machine's, and never the same twice. So both sides get this.
MEMORY = 4 << 30
STEADY = (
    f"void ggml_backend_dev_memory(void *gpu, long *free, long *all) {{ *free = *all = {MEMORY}; }}"
)


def line_for(monkeypatch, path, room):
    """`room` has the MiB that each GPU has beyond its margin."""
    monkeypatch.setattr(Device, "memory", (MEMORY, MEMORY))
    margins = ",".join(str((MEMORY >> 20) - mib) for mib in room)
    return [
        "-m",
        path,
        "-dev",
        ",".join(gpu.name for gpu in gpus()[: len(room)]),
        "-fitt",
        margins,
        "-fa",
        "on",
    ]


def theirs(line):
    command = "env", f"LD_PRELOAD={library_of(STEADY)}", peer_path("llama-server")
    with running(*command, *line, "-v", "--no-warmup", "--log-file", "theirs"):
        until(lambda: "listening on" in Path("theirs").read_text(errors="replace"))
    return placement_in(Path("theirs").read_text(errors="replace"))


def ours(lookup, monkeypatch, line):
    def stop_once_loaded(session, *_, **__):
        """The software device would take long over the server's warm-up."""
        session.model.reserve(0, 0)
        sys.exit()

    monkeypatch.setattr("lookup_cli.server.service.Service", stop_once_loaded)
    with pytest.raises(SystemExit):
        lookup("serve", *line, "-v", "--port", 0, "--spec-type", "none", "--log-file", "ours")
    return placement_in(Path("ours").read_text())


def write_experts():
    return write_model(
        "a.gguf", "qwen3moe", shape=Shape(width=256, inner=512, heads=4, head_size=64, layers=6)
    )


@pytest.mark.parametrize(
    ("model", "room", "flags"),
    [
        ("dense", [500], ""),
        ("dense", [300], ""),
        ("dense", [150], ""),
        ("dense", [100], "-c 1024 -ctk q8_0"),
        ("dense", [100], "-c 1024 -nkvo"),
        ("dense", [100], "-c 1024 --fit off"),
        ("dense", [100], "-fitc 512 -ngl 11 -ncffn 22"),
        ("dense", [70, 60], "-c 1024"),
        ("dense", [500, 500], "-ts 3,1 -ot blk.1.attn=Vulkan1,ffn_up=CPU"),
        ("dense", [100, 100], "-c 1024 -sm none -mg 1"),
        *(("experts", [room], "") for room in (40, 50, 54, 58, 62, 200)),
        ("experts", [45, 45], ""),
        ("experts", [40, 60], ""),
        ("experts", [200], "--cpu-moe"),
        ("experts", [200], "-ncmoe 2"),
    ],
)
def test_placement_is_llama_servers(lookup, monkeypatch, model_path, model, room, flags):
    path = model_path if model == "dense" else write_experts()
    line = [*line_for(monkeypatch, path, room), *flags.split()]
    assert ours(lookup, monkeypatch, line) == theirs(line)


def test_experts_leave_before_any_layer_does(lookup, monkeypatch):
    """Here llama.cpp gives a layer up, since it keeps the experts of the GPU's first."""
    line = line_for(monkeypatch, write_experts(), [28])
    assert [
        placed["layers"].count("CPU") for placed in (ours(lookup, monkeypatch, line), theirs(line))
    ] == [0, 1]


def test_room_is_kept_for_a_draft_model(lookup, monkeypatch, model_path):
    line = [*line_for(monkeypatch, model_path, [250]), "-c", 1024, "-p", "a", "-n", 0, "--draft", 1]
    assert lookup(*line).err.count("31 of 31") == 1
    drafted = lookup(*line, "-md", model_path, "--spec-type", "draft-model")
    main, draft = re.findall(r"Vulkan0 has (\d+) of 31", drafted.err)
    assert (int(main) < 20, int(draft)) == (True, 31)


def test_a_router_embeds_on_the_gpu_as_on_the_cpu():
    embedder = fetch_model("sentence-transformers/all-MiniLM-L6-v2:F16")
    Path("models.ini").write_text(
        f"[gpu]\nmodel = {embedder}\n[cpu]\nmodel = {embedder}\nngl = 0\n"
    )
    with Server("--models-preset", "models.ini", "-v") as server:
        on_gpu, on_cpu = (
            server.client.embeddings.create(model=name, input="The shop opens at nine.")
            .data[0]
            .embedding
            for name in ("gpu", "cpu")
        )
        status, log = server.stop()
    assert status == 0 and re.search("gpu: .*Vulkan0 model buffer", log)
    assert np.dot(on_gpu, on_cpu) > 0.999
