"""Have a model write the common text, which `auto` draws on before it knows its user's.

SmolLM2-1.7B (Apache-2.0) wrote the shipped text, on the topics beside this file.
"""

import argparse
import gzip
import json
from pathlib import Path

from lookup_cli.api import Model
from lookup_cli.llama.settings import Sampling
from lookup_cli.spec.settings import Speculation

TOPICS = Path(__file__).with_name("topics.txt")
SHIPPED = Path(__file__).parent.parent / "lookup_cli/spec/common_text.json.gz"
MAX_TOKENS = 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF whose licence lets us ship what it writes")
    session = Model(parser.parse_args().model).session(Speculation(spec_type="none"))
    requests = [[{"role": "user", "content": line}] for line in TOPICS.read_text().splitlines()]
    results = session.generate_many(
        requests, parallel=16, max_tokens=MAX_TOKENS, sampling=Sampling(seed=1)
    )
    answers = json.dumps([result["text"] for result in results], indent=0)
    SHIPPED.write_bytes(gzip.compress(answers.encode(), mtime=0))


if __name__ == "__main__":
    main()
