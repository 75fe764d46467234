"""The parsers that we wrote, each with a sound input, and ways to damage one."""

import contextlib
import functools
import io
import json
import struct
import zlib
from pathlib import Path

import numpy as np

from cache_formats.cache import Cache, write_cache
from cache_formats.identity import Format, Vocabulary
from cache_formats.learned import History, Learned, Run
from cache_formats.support.errors import InputError
from lookup_cli.corpus.documents import Corpus
from lookup_cli.corpus.settings import Input, Reading
from lookup_cli.jobs.configs import combine, load_config
from lookup_cli.jobs.recordings import Chunking, Recordings
from lookup_cli.jobs.settings import SILENT
from lookup_cli.kv.entries import Entry, read_entry, write_entry
from lookup_cli.llama.tokenizer import Tokenizer
from lookup_cli.models.hub import fetch_model
from lookup_cli.spec.costs.curve import linear_cost
from lookup_cli.spec.draft_files import open_sources
from lookup_cli.spec.replay import Recording, replay, replay_limits
from lookup_cli.spec.settings import DraftFiles, Speculation
from lookup_cli.spec.sources import make_drafter
from tests.rig import oracle
from tests.rig.basics import REPO
from tests.rig.logs import BASETEN, CHATS, EDGE, NGRAM, lines, table

TOKENS = (np.random.default_rng(0).zipf(1.4, 400) % 40).astype(np.int32)
INSERTS = [struct.pack("<i", n) for n in (0, -1, 1, 9, 2**21, 2**31 - 1, -(2**31))]
INSERTS += b'null true -1 1e999 99999999999999999999999 [ ] { } [] {} " "" : , & *a ! \\ud800 \xff \n <<: ? 0x ~'.split(
    b" "
)


def mutated(content, rng):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 6])):
        at, piece = rng.randrange(len(content) + 1), rng.choice([*INSERTS, rng.randbytes(1), b""])
        if len(piece) == 4 and rng.random() < 0.8:
            at -= at % 4
        content[at : at + rng.choice([len(piece)] * 6 + [0, 7, 10**6])] = piece
    return bytes(content)


def resealed(content, rng):
    """Mend a .lkc's checksums, as a faulty writer would, so that the damage gets further in."""
    with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError, struct.error):
        (offset,) = struct.unpack_from("<Q", content, 16)
        table = json.loads(content[offset:])
        for section in table["sections"].values():
            section["crc32"] = zlib.crc32(content[section["offset"] :][: section["size"]])
        text = json.dumps(table).encode()
        text = mutated(text, rng) if rng.random() < 0.3 else text
        return (
            content[:12]
            + struct.pack("<IQQ", zlib.crc32(text), offset, len(text))
            + content[32:offset]
            + text
        )
    return content


def flat_cache():
    return oracle.llama_bytes(oracle.count([TOKENS], (1, 2, 4)))


def mapped_cache():
    Path("seed").write_bytes(flat_cache())
    learned = Learned(
        History.of([Run(TOKENS[:9], TOKENS[9:30])]), {"other": np.ones(4, np.float32)}
    )
    write_cache(
        Path("seed"),
        Format.MAPPED,
        Cache(Path("seed")).tables(),
        vocabulary=Vocabulary("a", "b", 40),
        learned=learned,
    )
    return Path("seed").read_bytes()


def npy():
    np.save(file := io.BytesIO(), TOKENS[:9])
    return file.getvalue()


def use_cache(path):
    knowledge = open_sources(DraftFiles(path, path), None)
    for spec_type in ("auto", "ngram-cache"):
        with contextlib.suppress(InputError):
            drafter = make_drafter(Speculation(spec_type=spec_type), knowledge)
            replay(drafter, [Recording(TOKENS[:2], TOKENS[2:40])], replay_limits(linear_cost(0.25)))
    Cache(path).summary()
    Cache(path).verify()


@functools.cache
def tokenizer():
    return Tokenizer.open(fetch_model(REPO))


def use_log(path):
    with contextlib.suppress(InputError):
        list(Corpus([Input(path)], Reading()).passages(None))
    corpus = Corpus([Input(path)], Reading(input_format=path.suffix[1:]))
    with contextlib.suppress(InputError):
        for record in corpus.records(corpus.files[0]):
            corpus.shapes(None).request(record)
    list(Recordings(corpus, tokenizer(), Chunking()).read(SILENT))


def use_tokens(path):
    list(Recordings(Corpus([Input(path)], Reading()), None, Chunking()).read(SILENT))


def use_config(path):
    combine({}, load_config(str(path)), "auto").as_flags()


ENTRY = Entry(*(np.arange(size, dtype=np.uint8) for size in (90, 30, 8)), 0.5)


def entry_file():
    write_entry(file := io.BytesIO(), bytes(32), ENTRY)
    return file.getvalue()


def use_entry(path):
    """A miss counts as a refusal. Whatever is read must be what was written."""
    with path.open("rb") as file:
        if (entry := read_entry(file, path.stat().st_size, bytes(32))) is None:
            raise InputError(f"{path}: is a miss")
    assert all(map(np.array_equal, entry, ENTRY))


LOG = b'{"prompt": [1, 2], "completion": [3]}\n{"messages": [{"role": "user", "content": "b"}, {"role": "assistant", "content": [{"text": "a"}], "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}]}'
TARGETS = {
    "a.bin": (flat_cache, use_cache),
    "a.lkc": (mapped_cache, use_cache),
    "a.kv": (entry_file, use_entry),
    "a.npy": (npy, use_tokens),
    "a.tokens": (lambda: b"[1, 22,\n333]", use_tokens),
    "a.jsonl": (lambda: LOG, use_log),
    "shapes.jsonl": (lambda: lines(CHATS.values()).encode(), use_log),
    "log.json": (lambda: json.dumps(list(CHATS.values())[-3:], indent=1).encode(), use_log),
    "log.csv": (lambda: table(delimiter=";").encode(), use_log),
    "command.yaml": (
        lambda: f"docker_server:\n  start_command: vllm --speculative-config {NGRAM}".encode(),
        use_config,
    ),
    "a.yaml": (BASETEN.encode, use_config),
    "a.json": (EDGE.encode, use_config),
    "vllm.json": (
        lambda: (
            b'{"method": "ngram", "model": null, "num_speculative_tokens": 5, "prompt_lookup_min": 2}'
        ),
        use_config,
    ),
}


def is_refused(name, content, rng):
    """Use a damaged file. Any failure but an InputError that names it is raised."""
    Path(name).unlink(missing_ok=True)  # The last one may still be mapped.
    Path(name).write_bytes(resealed(content, rng) if name.endswith(".lkc") else content)
    try:
        TARGETS[name][1](Path(name))
    except InputError as error:
        assert name in str(error)
        return True
    return False
