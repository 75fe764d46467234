"""`make demo`: create a cache, replay a file, and generate with and without drafting."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

MODEL = "-hf HuggingFaceTB/SmolLM2-360M-Instruct"
CACHE = "build/demo.lkc"
GENERATE = f"generate {MODEL} --chat -f data/edit-prompt.txt --temp 0 -n 400 --json"


def lookup(arguments: str, *, capture: bool = False) -> str:
    print(f"\n$ lookup {arguments}", flush=True)
    command = [sys.executable, "-m", "lookup_cli", *shlex.split(arguments)]
    result = subprocess.run(
        command, stdout=subprocess.PIPE if capture else None, text=True, check=False
    )
    if result.returncode:
        sys.exit(result.returncode)
    return result.stdout


def main() -> None:
    print("The first run fetches the model (720 MB).")
    Path(CACHE).parent.mkdir(exist_ok=True)
    lookup(f"create {MODEL} -f data/corpus.txt -lcs {CACHE}")
    lookup(f"stats {MODEL} -f data/replay.txt -lcs {CACHE}")
    plain = json.loads(lookup(f"{GENERATE} --spec-type none", capture=True))
    drafted = json.loads(lookup(f"{GENERATE} -lcs {CACHE}", capture=True))
    print(f"\n{drafted['text']}\n")
    for name, run in (("plain", plain), ("drafting", drafted)):
        print(f"{name:9} {run['tokens_per_second']:6.1f} tokens/s, in {run['n_steps']} steps")
    same = "identical" if drafted["tokens"] == plain["tokens"] else "different"
    speedup = drafted["tokens_per_second"] / plain["tokens_per_second"]
    print(f"{speedup:.2f}x plain, with {same} output.")


if __name__ == "__main__":
    main()
