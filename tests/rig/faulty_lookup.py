"""`lookup`, with faults that a test switches on by writing their names into the file `faults`.

A name makes its function raise. With "hang " in front, the function never returns.
"""

import functools
import pkgutil
import time
from pathlib import Path

from lookup_cli.cli.main import main

PLACES = {
    "parsing": "lookup_cli.protocol.bodies:parse_request",
    "tokenizing": "lookup_cli.engine.loaded_model:tokenized",
    "scheduling": "lookup_cli.engine.scheduler:Scheduler._admit_waiting",
    "admitting": "lookup_cli.spec.auto.drafter:AutoDrafter.sync",
    "leasing": "lookup_cli.kv.slots:Slots._take_prefix",
    "drafting": "lookup_cli.spec.auto.drafter:AutoDrafter.propose",
    "the step": "lookup_cli.spec.runner:Runner.run",
    "sampling": "lookup_cli.llama.sampling:Sampler.pick",
    "learning": "lookup_cli.engine.drafters:DrafterPool.release",
    "finishing": "lookup_cli.kv.sequence:SequenceKV.close",
    "recovering": "lookup_cli.engine.scheduler:Scheduler.reset",
    "responding": "lookup_cli.engine.answer:OutputParser.parse",
    "saving": "lookup_cli.engine.session:add_to_dynamic",
}


def faults():
    return Path("faults").read_text().splitlines() if Path("faults").exists() else []


def faulty(name, function):
    @functools.wraps(function)
    def call(*args, **kwargs):
        if f"hang {name}" in faults():
            Path("hanging").touch()
            time.sleep(3600)
        if name in faults():
            raise RuntimeError("secret")
        return function(*args, **kwargs)

    return call


if __name__ == "__main__":
    for name, place in PLACES.items():
        owner, _, attribute = place.replace(":", ".").rpartition(".")
        owner = pkgutil.resolve_name(owner)
        setattr(owner, attribute, faulty(name, getattr(owner, attribute)))
    from lookup_cli.llama.native import llama

    decode = llama.llama_decode
    llama.llama_decode = lambda *args: -3 if "llama.cpp" in faults() else decode(*args)
    if "impatient" in faults():
        pkgutil.resolve_name("lookup_cli.engine.core").MAX_STEP_SECONDS = 0.5
    if "hasty" in faults():
        pkgutil.resolve_name("lookup_cli.server.running")._EXIT_SECONDS = 2
    main()
