"""Our kernels and llama.cpp's, in turns, beside this machine's memory speed and multiply peak."""

import ctypes
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from harness import arguments, print_machine, print_markdown

from lookup_cli.jobs.step_costs import StepTimer
from lookup_cli.kernels.code import Code, Module
from lookup_cli.kernels.compiling import compiled
from lookup_cli.kernels.isa import InstructionSet
from lookup_cli.kernels.values import I16, I32, I64, POINTER, vector
from lookup_cli.llama.context import Context
from lookup_cli.llama.gguf_model import GgufModel
from lookup_cli.llama.native import llama
from lookup_cli.llama.settings import Engine, round_context

SIZES = (1, 2, 4, 8, 16, 32)
SUMS, TURNS, AHEAD = 12, 10_000_000, 4096


def write_limits(module: Module, isa: InstructionSet, _source: str) -> None:
    """A loop that only reads memory, and one that only multiplies."""
    words = vector(I32, isa.lanes)
    code = Code(module, "read", [POINTER, I64])
    for offset in code.range(0, code.args[1], 64):
        (code.args[0] + offset + AHEAD).prefetch(2)
        (code.args[0] + offset).load(words).pinned()
    code.finish()
    code = Code(module, "multiply", [POINTER, I64])
    sums = [code.variable(code.constant(words, 0)) for _ in range(SUMS)]
    left = code.args[0].load(words)
    for _ in code.range(0, TURNS):
        for total in sums:
            if isa.has_vnni:
                total.value = isa.dot_bytes(total.value, left, left).pinned()
            else:
                left = left.pinned()
                pairs = isa.pair_products(left, left)
                total.value = (total.value.view(I16) + pairs).pinned().view(I32)
    code.finish()


class Machine:
    def __init__(self, isa: InstructionSet, num_threads: int, num_bytes: int) -> None:
        self._library = compiled(write_limits, isa, Path(__file__).read_text())
        self._memory = np.ones((num_threads, num_bytes // num_threads // 4096 * 4096), np.uint8)
        self._pool = ThreadPoolExecutor(num_threads)
        self._multiplies = num_threads * TURNS * SUMS * 4 * isa.lanes

    def bytes_a_second(self) -> float:
        return self._memory.nbytes / self._time("read")

    def multiplies_a_second(self) -> float:
        return self._multiplies / self._time("multiply")

    def _time(self, name: str) -> float:
        loop = self._library.function(name, ctypes.c_void_p, ctypes.c_int64)
        started = time.perf_counter()
        list(self._pool.map(lambda part: loop(part.ctypes.data, part.nbytes), self._memory))
        return time.perf_counter() - started


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--depth", type=int, default=400, help="tokens before the steps")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--prompts", type=int, default=3, help="times that the prompt is timed")
    parser.add_argument("--threads", type=int, default=Engine().num_threads)
    args = parser.parse_args()
    print_machine()
    timers, models = {}, {}
    for kernels in ("own", "llama"):
        engine = Engine(kernels=kernels, threads=args.threads)
        models[kernels] = GgufModel(args.model, engine)
        context = Context(models[kernels], engine, round_context(args.depth + max(SIZES)), 64)
        timers[kernels] = StepTimer(context, args.depth)
    own = models["own"]
    weights, parameters = llama.llama_model_size(own.handle), llama.llama_model_n_params(own.handle)
    machine = Machine(own.backend.isa, args.threads, weights)

    found: dict[object, list[float]] = defaultdict(list)
    for _ in range(args.prompts):
        for kernels, timer in timers.items():
            found[kernels, "prompt"].append(timer.time_prompt())
    for _ in range(args.rounds):
        found["peak"].append(machine.multiplies_a_second())
        found["memory"].append(machine.bytes_a_second())
        for kernels, timer in timers.items():
            for size in SIZES:
                found[kernels, size].append(timer.time_step(size))

    def middle(formula: Callable[..., float], *keys: object) -> float:
        """The machine drifts, so figures are compared within each round."""
        return statistics.median(map(formula, *(found[key] for key in keys)))

    def over(one: object, other: object) -> str:
        return f"{middle(lambda a, b: a / b, one, other):.2f}"

    # A plain step reads all weights but the embeddings, which may be the output layer too.
    read = weights + args.depth * own.backend.cell_size
    print(
        f"Memory: {middle(float, 'memory') / 1e9:.1f} GB/s. Multiply peak: "
        f"{middle(float, 'peak') / 1e9:.0f} G/s. A plain step reads {read / 1e9:.2f} GB.\n"
    )
    rows = [
        [
            model.backend.name,
            f"{1e3 * middle(float, (name, 1)):.1f}",
            f"{middle(lambda step, speed: read / step / speed, (name, 1), 'memory'):.0%}",
            *(over((name, size), (name, 1)) for size in SIZES[1:]),
            f"{middle(float, (name, 'prompt')):.0f}",
            f"{middle(float, (name, 'prompt')) * parameters / middle(float, 'peak'):.0%}",
        ]
        for name, model in models.items()
    ]
    ratios = [over(("llama", size), ("own", size)) for size in SIZES]
    prompt = over(("own", "prompt"), ("llama", "prompt"))
    rows.append(["ours, times as fast", ratios[0], "", *ratios[1:], prompt, ""])
    header = ["kernels", "plain step, ms", "of the memory limit", *map(str, SIZES[1:])]
    print_markdown([*header, "prompt, tokens/s", "of the multiply peak"], rows)


if __name__ == "__main__":
    main()
