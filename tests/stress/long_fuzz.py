"""Fuzz one parser with atheris (`pip install atheris`), with bounds checks on.

python -m tests.stress.long_fuzz lkc --seconds 600
"""

import argparse
import logging
import os
import random
import sys
import tempfile
import time
import traceback
import zlib
from collections import Counter
from pathlib import Path

import atheris

PARSERS = {
    "llama": ["a.bin"],
    "lkc": ["a.lkc"],
    "tokens": ["a.npy", "a.tokens"],
    "jsonl": ["a.jsonl", "shapes.jsonl"],
    "tables": ["log.json", "log.csv"],
    "configs": ["a.yaml", "a.json", "vllm.json", "command.yaml"],
}


def instrument_plain_functions():
    """numba cannot compile an instrumented function, so kernels are checked but guide nothing."""
    for name, module in list(sys.modules.items()):
        if name.startswith(
            ("cache_formats.", "lookup_cli.chat.", "lookup_cli.corpus.", "lookup_cli.config.")
        ):
            own = [v for v in vars(module).values() if getattr(v, "__module__", None) == name]
            methods = [m for kind in own if isinstance(kind, type) for m in vars(kind).values()]
            for function in own + methods:
                if type(function) is type(main):
                    atheris.instrument_func(function)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parser", choices=PARSERS)
    parser.add_argument("--seconds", type=int, default=600, help="of processor time")
    options = parser.parse_args()
    os.environ["NUMBA_BOUNDSCHECK"] = "1"
    from tests.rig.fuzz_targets import TARGETS, is_refused, mutated

    logging.disable()
    os.chdir(tempfile.mkdtemp(prefix="fuzz-"))
    Path("corpus").mkdir()
    names, outcomes, faults = PARSERS[options.parser], Counter(), set()
    sound = []
    for number, name in enumerate(names):  # An input's first byte picks the kind of file.
        content = TARGETS[name][0]()
        is_refused(name, content, random.Random(0))  # Imports and compiles.
        sound.append(bytes([number]) + content)
        Path("corpus", name).write_bytes(sound[-1])
    instrument_plain_functions()
    deadline = time.process_time() + options.seconds

    def mutate(data, max_size, seed):
        if seed % 3 == 0:
            return atheris.Mutate(data, max_size)
        if seed % 3 == 1:  # The corpus soon fills with inputs that are refused at the door.
            data = sound[sum(data[:1]) % len(names)]
        return (data[:1] + mutated(data[1:], random.Random(seed)))[:max_size]

    def try_one(data):
        name, rng = names[sum(data[:1]) % len(names)], random.Random(zlib.crc32(data))
        try:
            outcomes["refused" if is_refused(name, data[1:], rng) else "read"] += 1
        except Exception as error:
            outcomes["faults"] += 1
            place = traceback.extract_tb(error.__traceback__)[-1][:2]
            if place not in faults:
                faults.add(place)
                kept = Path(name).rename(f"fault-{len(faults)}-{name}").absolute()
                print(kept, traceback.format_exc(), flush=True)
        if time.process_time() > deadline:
            print(f"{options.parser}: {outcomes.total():,} inputs, {dict(outcomes)}", flush=True)
            os._exit(bool(faults))  # libFuzzer stops only by its own clock, which is the wall's.

    flags = ["corpus", "-max_len=50000", "-verbosity=0"]
    atheris.Setup([sys.argv[0], *flags], try_one, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
