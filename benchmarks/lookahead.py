"""Tokens a step at (15, 5, 15), which llama-lookahead fixes in code, beside that program."""

import re

from benchmarks.harness import ROOT, Failed, arguments, ours, peer, print_markdown

PROMPTS = {
    "code": (ROOT / "data/edit-prompt.txt").read_text()[:700],
    "prose": "The history of the bicycle begins",
    "a list": "Ten things to see in Rome:\n1.",
}
SHAPE = ("--lookahead-window", 15, "--lookahead-ngram", 5, "--lookahead-verify", 15)


def main() -> None:
    model, rows = arguments(__doc__).parse_args().model, []
    for name, prompt in PROMPTS.items():
        flags = ("-m", model, "-p", prompt, "--no-escape", "-n", 128, "--temp", 0, "-c", 2048)
        mine = ours("generate", *flags, "--spec-type", "lookahead", *SHAPE).json
        try:
            found = dict(re.findall(r"(n_\w+) += (\d+)", peer("llama-lookahead", *flags).stderr))
            num_tokens, num_accepted = int(found["n_predict"]), int(found["n_accept"])
            theirs = f"{num_tokens / (num_tokens - num_accepted):.2f}"
        except Failed as error:
            theirs = f"fails: {str(error).splitlines()[-1]}"
        rows.append([name, theirs, f"{mine['n_predict'] / mine['n_steps']:.2f}"])
    print_markdown(["text", "llama-lookahead", "`lookahead`"], rows)


if __name__ == "__main__":
    main()
