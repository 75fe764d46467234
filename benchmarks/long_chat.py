"""Memory and time per token over 200 turns of one chat, saved to a dynamic cache after each."""

import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
from harness import ROOT, arguments, print_markdown

NUM_TURNS, GROUP = 200, 40


def main() -> None:
    model = arguments(__doc__).parse_args().model
    questions = [
        line for line in (ROOT / "data/corpus.txt").read_text().splitlines() if line.endswith("?")
    ]
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-m", model, "-n", 24, "-s", 1, "-c", 1024, "-lcd", Path(folder, "chat.lkc")]
        chat = subprocess.Popen(
            [sys.executable, "-m", "lookup_cli", "generate", *map(str, flags)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        rows, num_tokens, seconds = [], 0, 0.0
        for turn in range(1, NUM_TURNS + 1):
            print(f"Number {turn}: {questions[turn % len(questions)]}", file=chat.stdin, flush=True)
            words = next(line for line in chat.stderr if "tokens/s" in line).split()
            num_tokens = num_tokens + int(words[0])
            seconds = seconds + int(words[0]) / float(words[2])
            if turn % GROUP == 0:
                memory = psutil.Process(chat.pid).memory_info().rss / 1e6
                rows.append(
                    [
                        f"{turn - GROUP + 1}–{turn}",
                        f"{1e3 * seconds / num_tokens:.1f}",
                        f"{memory:.0f}",
                    ]
                )
                num_tokens, seconds = 0, 0.0
        chat.communicate()
    print_markdown(["turns", "ms a token", "memory, MB"], rows)


if __name__ == "__main__":
    main()
