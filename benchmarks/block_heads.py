"""The time of a block and its verification beside llama-server's, with random weights.

The shapes are those of Qwen3-4B in Q4_K, and of z-lab/Qwen3-4B-DFlash-b16 in Q8_0.
"""

import itertools
import statistics
import tempfile
import time
from pathlib import Path

import gguf

from benchmarks.clients import OURS, Running, running
from benchmarks.harness import alternate, machine, peer_path, print_markdown, ratios
from benchmarks.published_shapes import SHAPES, write_random, write_shape
from tests.rig import tiny_heads, tiny_models

VOCABULARY, TARGET_LAYERS, BLOCK, ROUNDS = 151_936, (2, 10, 18, 26, 34), 16, 3


def write_pair(main: Path, head: Path) -> None:
    shape = SHAPES["Qwen3-4B"]
    write_shape(main, shape._replace(layers=shape.layers[:1] * 36, vocabulary=VOCABULARY), "Q4_K")
    writer, own = gguf.GGUFWriter(head, "dflash"), tiny_models.Shape(2560, 9728, 32, 8, 128, 5)
    tiny_models.add_bytes(writer, VOCABULARY - 259, None, (), ())
    tensors = tiny_heads.block_head(writer, "dflash", own, TARGET_LAYERS, VOCABULARY, BLOCK)
    write_random(writer, tensors, "Q8_0")


def step_ms(server: Running, _round: int) -> float:
    """Return the median time between the bursts of a stream, each of which is a step."""
    body = {"prompt": list(range(100, 116)), "temperature": 0, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", "/completion", json=body | {"n_predict": 400}) as response:
        times = (time.perf_counter() for line in response.iter_lines() if line)
        gaps = (later - earlier for earlier, later in itertools.pairwise(times))
        step = statistics.median(itertools.islice((gap for gap in gaps if gap > 0.02), 7))
    time.sleep(1.5 * step)  # The step that was under way ends.
    return 1e3 * step


def main() -> None:
    print(machine(), end="\n\n")
    with tempfile.TemporaryDirectory() as folder:
        write_pair(model := Path(folder, "main.gguf"), head := Path(folder, "head.gguf"))
        rows = []
        for length in (0, 7, BLOCK - 1):
            flags = ["-m", model, "-c", 512, "-np", 1, "--spec-type"]
            flags += (
                ["draft-dflash", "-md", head, "--spec-draft-n-max", length] if length else ["none"]
            )
            with running(*OURS, *flags) as one, running(peer_path("llama-server"), *flags) as other:
                ours, theirs = alternate((one, other), range(ROUNDS), step_ms).values()
            medians = (f"{statistics.median(side):,.0f}" for side in (ours, theirs))
            rows.append([length, *medians, ratios(theirs, ours)])
    print_markdown(["drafted", "a step of ours, ms", "llama-server's", "times as fast"], rows)


if __name__ == "__main__":
    main()
