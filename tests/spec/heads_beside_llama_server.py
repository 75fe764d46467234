"""`make test-heads`: every chain that a head drafts for us, llama-server verifies too."""

import re
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import gguf
import numpy as np
import pytest

from benchmarks.clients import running
from benchmarks.harness import peer_path
from lookup_cli.engine.loaded_model import LoadedModel
from lookup_cli.engine.request import Request
from lookup_cli.engine.session import Session
from lookup_cli.llama.settings import Engine, Sampling
from lookup_cli.spec import loop
from lookup_cli.spec.settings import DraftFiles, Speculation
from tests.rig import tiny_heads

CHAIN = 3


@pytest.mark.parametrize("name", tiny_heads.PAIRS)
def test_llama_server_verifies_each_of_our_chains(name):
    main, head = tiny_heads.PAIRS[name]()
    for path in filter(None, (main, head)):
        untie(path)
    kind, file = f"draft-{name.split()[0]}", head and str(head)
    chain = Speculation(spec_type=kind, draft_model=file, draft_n_max=CHAIN)
    num_chains, num_shared = compared(peer_path("llama-server"), main, chain)
    assert num_shared == num_chains > 0


def untie(path):
    """The tests' models give most tokens a logit of 0, and the programs break ties differently."""
    for tensor in gguf.GGUFReader(path, "r+").tensors:
        if tensor.name in ("output.weight", "token_embd.weight"):
            rows = tensor.data
            is_zero, ramp = ~rows.any(axis=1), np.arange(len(rows), dtype=np.float32)
            rows[is_zero] = np.outer(ramp * 1e-5, rows[is_zero.argmin()])[is_zero]


def compared(peer, main, chain):
    """Both run llama.cpp's kernels. Its server picks a token before it drafts, so we get that."""
    prompts = np.random.default_rng(0).choice(tiny_heads.LETTERS, (8, 20)).tolist()
    flags = ["-m", main, "-np", 1, "--spec-type", chain.spec_type, "--spec-draft-n-max", CHAIN]
    flags += ["-md", chain.draft_model] if chain.draft_model else []
    # Its checkpoints split a prompt, which changes what its EAGLE-3 drafts for a hybrid model.
    flags += ["-t", 1, "-c", 512, "--ctx-checkpoints", 0, "-v", "--log-file", "log"]
    # A bias keeps both main models to the letters.
    bias = dict.fromkeys(tiny_heads.LETTERS.tolist(), 50)
    body = {"n_predict": 45, "temperature": 0, "return_tokens": True, "cache_prompt": False}
    body["logit_bias"] = list(bias.items())
    replies, logs = [], []
    # A server pairs the first token of a prompt with the last MTP state of the request before.
    for prompt in prompts:
        with running("env", "LLAMA_BATCH_DEBUG=2", peer, *flags) as (_, http):
            replies.append(http.post("/completion", json=body | {"prompt": prompt}).json())
            time.sleep(0.2)  # Its log is written by a thread of its own.
        logs.append(Path("log").read_text(errors="replace").split("processing task, is_child")[1])
    session = Session(LoadedModel(main, Engine(kernels="llama", threads=1)), chain, DraftFiles())
    steps, verify, counts = [], loop.verify, np.zeros(2, int)

    def noting(drafter, target, proposal, *rest):
        start, draft = target.kv.length - 1, proposal.draft
        tokens = [target.kv.pending[-1], *draft.tokens[: draft.size].tolist()]
        steps.append(
            (list(enumerate(tokens, start)), step := verify(drafter, target, proposal, *rest))
        )
        return step

    for prompt, reply, log in zip(prompts, replies, logs, strict=True):
        found = re.findall(r"id = +(\d+) .*?pos = +(\d+)", log, re.DOTALL)
        theirs, sampling = [(int(at), int(token)) for token, at in found], Sampling(temperature=0)
        request = Request(prompt=np.array(prompt + reply["tokens"][:1], np.int32), max_tokens=40)
        steps.clear()
        with patch.object(loop, "verify", noting):
            session.generate(replace(request, sampling=sampling, logit_bias=bias)).finish()
        text = prompt + reply["tokens"]
        for batch, step in steps:
            if text[batch[0][0] + 1 :][: len(step.tokens)] != step.tokens:
                break  # A near tie in the main model has fallen the other way.
            if len(batch) > CHAIN:
                is_there = any(theirs[n : n + len(batch)] == batch for n in range(len(theirs)))
                counts += 1, is_there
    return tuple(counts.tolist())
