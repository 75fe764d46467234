"""Time and memory when a job is ten times as large.

A command is a whole process. What a tiny job costs is start-up, and is taken off.
"""

import csv
import json
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.caches import write_prefix
from benchmarks.harness import Run, arguments, ours, print_markdown
from lookup_cli.chat.parsing.splitting import Form
from lookup_cli.chat.parsing.syntaxes import SYNTAXES
from lookup_cli.constraints.structure import Tools
from lookup_cli.corpus.documents import Corpus
from lookup_cli.corpus.settings import Input, Reading
from lookup_cli.engine.answer import Answer, OutputParser
from lookup_cli.engine.events import Token

TURN_BYTES = 2000
# How each family writes an argument named "text".
ARGUMENTS = {"Hermes": '{"text": "', "Qwen's XML": "<parameter=text>\n", "LFM2": "text='"}


def commands(
    model: Path, corpus: Path, folder: Path
) -> dict[str, tuple[Callable[[int], Run], int]]:
    """Return each job, which takes a size, with its base size."""
    text, log, output = folder / "text", folder / "log.jsonl", folder / "out.lkc"

    def create(megabytes: int) -> Run:
        write_prefix(corpus, megabytes, text)
        if not megabytes:
            text.write_text("A few words will do.")
        return ours("create", "-m", model, "-f", text, "-lcs", output, "--memory", "64M")

    def replay(spec_type: str, num_requests: int) -> Run:
        with corpus.open(errors="ignore") as source, log.open("w") as lines:
            for _ in range(max(num_requests, 1)):
                turn = source.read(TURN_BYTES)
                print(json.dumps({"prompt": turn[:1500], "completion": turn[1500:]}), file=lines)
        return ours("stats", "-m", model, "-f", log, "--spec-type", spec_type)

    def transcript(num_turns: int) -> Run:
        with corpus.open(errors="ignore") as source, log.open("w") as lines:
            for role in ("user", "assistant") * max(num_turns, 1):
                message = {"type": "message", "role": role, "content": source.read(TURN_BYTES // 2)}
                print(json.dumps({"type": "response_item", "payload": message}), file=lines)
        return ours("stats", "-m", model, "-f", log, "--spec-type", "auto")

    def merge(num_files: int) -> Run:
        if not (part := folder / "part.bin").exists():
            write_prefix(corpus, 10, text)
            ours("create", "-m", model, "-f", text, "-lcs", part)
        return ours("merge", *[part] * max(num_files, 1), output, "--memory", "256M")

    return {
        "`create --memory 64M`, MB": (create, 10),
        "`stats`, requests": (partial(replay, "ngram-cache"), 400),
        "`stats` with `auto`'s history, requests": (partial(replay, "auto"), 80),
        "`stats` with `auto`, a transcript's turns": (transcript, 80),
        "`merge --memory 256M`, files": (merge, 15),
    }


def read_log(path: Path, num_records: int, num_lines: int) -> float:
    text = 'A line, with "quotes".\n' * num_lines
    records = [{"prompt": text, "completion": text}] * num_records
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([records[0], *(record.values() for record in records)])
        elif path.suffix == ".json":
            json.dump(records, file, indent=1)
        else:
            file.writelines(json.dumps(record) + "\n" for record in records)
    started, corpus = time.perf_counter(), Corpus([Input(path)], Reading(), expects_logs=True)
    shapes = corpus.shapes(None)
    for record in corpus.records(corpus.files[0]):
        shapes.read(record)
    return time.perf_counter() - started


def stream_call(family: str, num_tokens: int) -> float:
    syntax = next(syntax for syntax in SYNTAXES if syntax.family == family)
    opening = (syntax.opening + syntax.call).replace("~", "").replace("$name", "write")
    parameters = {"type": "object", "properties": {"text": {"type": "string"}}}
    tools = Tools.parse([{"name": "write", "parameters": parameters}], "auto", "")
    parser = OutputParser(Answer(0, structure=tools, form=Form(syntax=syntax)))
    texts = [opening.partition("$arguments")[0] + ARGUMENTS[family]]
    texts += ["    x", " =", " b", "[1", "]"] * (num_tokens // 5)
    started = time.perf_counter()
    sizes = [len(list(parser.parse([Token(0, text, None, None)]))) for text in texts]
    assert min(sizes) == 2, "each token has brought more of the arguments"
    return time.perf_counter() - started


def row(name: str, size: int, base: float, large: float, memory: str = "") -> list[str]:
    sizes, seconds = f"{size:,} and {10 * size:,}", f"{base:.2f} and {large:.2f}"
    return [name, sizes, seconds, f"{large / base:.1f}", memory]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("corpus", type=Path, help="100 MB of text")
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        for name, (job, size) in commands(options.model, options.corpus, Path(folder)).items():
            _compiling, tiny, *runs = (job(times * size) for times in (0, 0, 1, 10))
            memory = " and ".join(f"{run.peak_mb:.0f}" for run in runs)
            rows.append(row(name, size, *(run.seconds - tiny.seconds for run in runs), memory))
        calls = {f"streaming a call, {it}": (partial(stream_call, it), 2000) for it in ARGUMENTS}
        for log in (Path(folder, f"log.{suffix}") for suffix in ("jsonl", "json", "csv")):
            calls[f"`{log.suffix}`, records"] = partial(read_log, log, num_lines=20), 3000
            calls[f"`{log.suffix}`, one record's lines"] = partial(read_log, log, 1), 100_000
        for name, (call, size) in calls.items():
            seconds = (min(call(times * size) for _ in range(2)) for times in (1, 10))
            rows.append(row(name, size, *seconds))
    print_markdown(["job", "sizes", "seconds", "ratio", "peak memory, MB"], rows)


if __name__ == "__main__":
    main()
