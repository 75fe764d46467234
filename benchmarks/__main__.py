"""Run the benchmarks behind the manual's figures, and print their tables.

Each result is kept in build/bench, so a run that was stopped goes on where it was. Delete a result
to measure it again.
"""

import argparse
import shlex
import subprocess
import sys
import time
from pathlib import Path
from shutil import which

from benchmarks.harness import ROOT, SMALL_MODEL, model_path
from benchmarks.published_shapes import write_hybrid
from cache_formats.support.files import replacing_by_name

RESULTS, INPUTS = ROOT / "build/bench", ROOT / "build/bench-inputs"
LIVE = "live {prompts} --model {large} -n 64 --spec-type auto --no-peer"
METHODS = "auto,ngram-cache,prompt-lookup,draft-model,lookahead"
ONE_BY_ONE = "--sides 1:none 1:auto --batch 1"
SHORT = "--depth 128 --chunk 128 --rounds 5"
CONVERTED = {
    "large": ("HuggingFaceTB/SmolLM3-3B", "SmolLM3-3B-Q4_K_M.gguf"),
    "mixture": ("ibm-granite/granite-3.1-1b-a400m-instruct", "Granite-3.1-1B-A400M-Q4_K_M.gguf"),
}
BENCHMARKS = {
    "headline": "headline {prompts} --model {large} --others {mixture} {medium}",
    "live": f"{LIVE} --limit 4",
    "live-experts": "live {prompts} --model {mixture} -n 64 --spec-type auto --no-peer --limit 4",
    "draft-model": f"{LIVE} --limit 4 --kinds maths conversation reasoning -md {{small}}",
    "long-context": f"{LIVE} --limit 2 --kinds rewriting conversation --context {{wiki}}",
    "methods": "live {prompts} --model {medium} --limit 2 -n 64 --kinds rewriting conversation "
    f"-md {{small}} --spec-type {METHODS}",
    "extraction": f"throughput {{prompts}} --model {{large}} --kind extraction {ONE_BY_ONE}",
    "agent-calls": "agent_calls {prompts} --model {large}",
    "batches": "throughput {prompts} --model {large} --rounds 2 --tokens 32",
    "load": "throughput {prompts} --model {middle} --rounds 2 --tokens 32 --beside-plain "
    "--sides 2:none 2:auto 4:none 4:auto 8:none 8:auto",
    "memories": "memories {hybrid}",
    "expert-drafts": "experts {workloads} {routing}",
    "serving": "serving {prompts} --model {large} --tokens 64",
    "router": "router {wiki} --model {medium} --large {large}",
    "embeddings": "embeddings {wiki}",
    "kernels": "kernels {wiki} --model {large} --prompt 256 --depths 8192 512 --sizes 1 4 8 16 "
    "--rounds 5",
    "many-cores": "kernels {wiki} --model {large} --prompt 128 --depths 8192 --sizes 1 8 "
    "--rounds 3 --shares 16",
    "weight-types": f"weight_types {SHORT} --types IQ1_S IQ2_XS IQ3_XXS TQ2_0 NVFP4 Q4_K",
    "experts": f"weight_types {SHORT} --shape Qwen3-30B-A3B --types IQ2_XS Q4_K",
    "latent-attention": f"weight_types {SHORT} --shape GLM-4.7-Flash --types Q4_K",
    "mamba": f"weight_types {SHORT} --shape Granite-4.0-H-Micro --types Q4_K",
    "offload": "offload --model {middle}",
    "block-heads": "block_heads",
    "perplexity": "perplexity {wiki} --window 512 --windows 8",
    "perplexity-experts": "perplexity {wiki} --model {mixture} --window 512 --windows 8",
    "exactness": "exactness",
    "prompt-cache": "prompt_cache {wiki} --model {large} --tokens 2048",
    "start": "start",
    "lookahead": "lookahead",
    "fairness": "fairness {wiki}",
    "guessing": "guessing --requests 1000 --control 120",
    "caches": "caches {corpus} {wiki}",
    "tenfold": "tenfold {corpus}",
    "workloads": "workloads {workloads}",
    "arm": "arm",
}


def lack_of(name: str) -> str | None:
    """Return what a benchmark needs and `prepare` does not make, if that is missing."""
    if name == "offload" and not (ROOT / "build/vulkan/bin/libggml-vulkan.so").exists():
        return "the backend that `make test-gpu` builds"
    return "llvm-mca-19" if name == "arm" and not which("llvm-mca-19") else None


def train_held_out(data: Path, large: Path) -> None:
    """Train weights for each workload that have not seen it, once."""
    workloads = sorted(data.glob("workloads/*.jsonl"))
    if not all((ROOT / f"build/training/without-{it.stem}.npy").exists() for it in workloads):
        command = [sys.executable, "training/train.py", *workloads, "--held-out-only"]
        command += ["--prose", data / "wikitext/wiki.valid.raw", "--large-model", large]
        subprocess.run([*command, "--avoid", *data.glob("prompts/*.jsonl")], cwd=ROOT, check=True)


def prepare(data: Path) -> dict[str, str]:
    """Fetch and make what the benchmarks read, once. Return each as a command line names it."""
    INPUTS.mkdir(parents=True, exist_ok=True)
    paths = {name: INPUTS / file for name, (_, file) in CONVERTED.items()}
    for name, (repository, _) in CONVERTED.items():
        if not paths[name].exists():
            subprocess.run([ROOT / "scripts/convert-model.sh", repository, paths[name]], check=True)
    train_held_out(data, paths["large"])
    hybrid, corpus = INPUTS / "hybrid.gguf", INPUTS / "corpus.txt"
    if not hybrid.exists():
        with replacing_by_name(hybrid) as temporary:
            write_hybrid(temporary)
    if not corpus.exists():
        script = [sys.executable, "-m", "benchmarks.debian_corpus"]
        subprocess.run([*script, corpus, "--size", "100"], check=True)
    paths |= {"hybrid": hybrid, "corpus": corpus, "small": model_path(SMALL_MODEL)}
    paths["medium"] = model_path("HuggingFaceTB/SmolLM2-360M-Instruct")
    paths["middle"] = model_path("HuggingFaceTB/SmolLM2-1.7B-Instruct")
    paths |= {"prompts": data / "prompts", "wiki": data / "wikitext/wiki.test.raw"}
    paths |= {name: data / name for name in ("workloads", "routing")}
    return {name: shlex.quote(str(path)) for name, path in paths.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    parser.add_argument("data", type=Path, help="has prompts/, routing/, wikitext/ and workloads/")
    parser.add_argument("names", nargs="*", help=f"only these of: {', '.join(BENCHMARKS)}")
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"no benchmark is named {', '.join(sorted(unknown))}")
    if not (options.data / "prompts/spec_bench.jsonl").exists():
        parser.error(f"{options.data}: has no prompts/spec_bench.jsonl; see docs/benchmarks.md")
    inputs, failed = prepare(options.data.resolve()), []
    commit = subprocess.getoutput("git describe --always --dirty")
    RESULTS.mkdir(exist_ok=True)
    for name in options.names or BENCHMARKS:
        if not (result := RESULTS / f"{name}.md").exists():
            if lack := lack_of(name):
                print(f"## {name}\n\nLeft out, since it needs {lack}.\n", flush=True)
                continue
            script, *flags = shlex.split(BENCHMARKS[name].format(**inputs))
            started, command = time.monotonic(), [sys.executable, "-m", f"benchmarks.{script}"]
            run = subprocess.run([*command, *flags], cwd=ROOT, stdout=subprocess.PIPE, text=True)
            if run.returncode:
                failed.append(name)
                continue
            heading = f"## {name}\n\n`{BENCHMARKS[name]}` at {commit}"
            result.write_text(f"{heading}, in {time.monotonic() - started:.0f} s\n{run.stdout}")
        print(result.read_text(), flush=True)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
