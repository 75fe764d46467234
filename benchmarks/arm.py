"""Arm's tiles as llvm-mca models them. No Arm processor is needed, and none is timed."""

import argparse
import re
import subprocess

from benchmarks.harness import print_markdown
from lookup_cli.kernels.matmul.formats import FORMATS
from lookup_cli.kernels.matmul.tiles import write_tile
from tests.rig.arm_listings import NEON, functions, loop_of, spills

TURNS = 100
PEAK = [f"\tsdot\tv{n}.4s, v30.16b, v31.4b[0]" for n in range(24)]


def cycles(program: str, core: str, lines: list[str]) -> float:
    flags = ["-mtriple=aarch64", f"-mcpu={core}", f"-iterations={TURNS}", "-resource-pressure=0"]
    report = subprocess.check_output([program, *flags], input="\n".join(lines), text=True)
    found = re.search(r"Total Cycles: +(\d+)", report)
    assert found, report
    return int(found[1]) / TURNS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mca", default="llvm-mca-19", help="of LLVM 19 or later")
    parser.add_argument("--types", nargs="+", default=["Q8_0", "Q4_K", "Q6_K", "Q4_0"])
    cores = ["neoverse-n1", "neoverse-n2", "neoverse-v2", "apple-m1"]
    parser.add_argument("--cores", nargs="+", default=cores)
    options, rows = parser.parse_args(), []
    peaks = [len(PEAK) / cycles(options.mca, core, PEAK) for core in options.cores]
    for name in options.types:
        loop = loop_of(functions(write_tile, FORMATS[name], 8)["tile_8"])
        needed = FORMATS[name].block // 4 * NEON.tile[0] * 8  # The weights' own dot products.
        shares = [
            f"{needed / cycles(options.mca, core, loop) / peak:.1%}"
            for core, peak in zip(options.cores, peaks, strict=True)
        ]
        rows.append([name, len(loop), needed, len(spills(loop)), *shares])
    print_markdown(["8 tokens", "instructions", "dot products", "spills", *options.cores], rows)


if __name__ == "__main__":
    main()
