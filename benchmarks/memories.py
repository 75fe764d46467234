"""Hybrid and sliding-window models, with random weights: what a step costs, and what is held.

A server's memory is what it holds after its answers, beyond what it holds with the least settings.
"""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks.clients import OURS, chat, running, stream
from benchmarks.harness import arguments, ours, peer_path, print_markdown
from benchmarks.published_shapes import SHAPES, write_shape


def held_mb(server: tuple[object, ...], model: Path, context: int, num_requests: int) -> float:
    flags = (
        "-m",
        model,
        "-c",
        context,
        "--cache-ram",
        0,
        *["-np", num_requests] * (num_requests > 0),
    )
    with running(*server, *flags) as own, ThreadPoolExecutor(8) as pool:
        bodies = [chat(f"{n} Hello", max_tokens=16) for n in range(max(1, num_requests))]
        list(pool.map(lambda body: stream(own.http, body), bodies))
        memory = psutil.Process(own.process.pid).memory_info()
        return (memory.rss - memory.shared) / 1e6


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("hybrid", type=Path, help="from published_shapes.write_hybrid")
    options = parser.parse_args()
    curves = {
        kernels: ours("bench", "--curve", "-m", options.hybrid, "--kernels", kernels).json["curve"][
            "steps"
        ]
        for kernels in ("own", "llama")
    }
    sizes = (2, 4, 8, 16)
    rows = (
        [
            name,
            f"{steps[0]['t_ms']:.0f}",
            *(f"{s['cost']:.2f}" for s in steps if s["size"] in sizes),
        ]
        for name, steps in curves.items()
    )
    print_markdown(["kernels", "a plain step, ms", *(f"a step of {it}" for it in sizes)], rows)
    with tempfile.TemporaryDirectory() as folder:
        sliding = write_shape(Path(folder, "random.gguf"), SHAPES["Gemma-3-4B"], "Q4_K")
        cases = {
            "Qwen3.5-0.8B, eight requests": (options.hybrid, (2048, 8), (2048, 1)),
            "12 layers of Gemma 3 4B, `-c 32768`": (sliding, (32768, 0), (256, 1)),
        }
        rows = (
            [
                name,
                *(
                    f"{held_mb(server, model, *most) - held_mb(server, model, *least):,.0f}"
                    for server in (OURS, (peer_path("llama-server"),))
                ),
            ]
            for name, (model, most, least) in cases.items()
        )
        print_markdown(["memory, MB", "ours", "llama-server"], rows)


if __name__ == "__main__":
    main()
