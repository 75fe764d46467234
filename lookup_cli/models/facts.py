"""What a model's header says of it. As a program, it prints that for each path on its input."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from lookup_cli.chat.parsing.syntaxes import thinking_in
from lookup_cli.llama.header import Header
from lookup_cli.llama.shards import shards_of, weights_size

_SIZES = ("context_length", "embedding_length", "block_count", "expert_count")


def facts_of(path: Path) -> dict[str, Any]:
    headers = list(map(Header.read, shards_of(path)))
    if not (header := headers[0]) or not all(headers):
        return {}
    template, keys = header.text("tokenizer.chat_template"), (f"{{}}.{it}" for it in _SIZES)
    abilities = {"completion": True, "tools": template, "thinking": thinking_in(template)}
    abilities["insert"] = bool(header.numbers("tokenizer.ggml.fim_pre_token_id"))
    if pooling := header.pooling:
        abilities = {"rerank" if pooling == "rank" else "embedding": True}
    return {
        "size": weights_size(path),
        "modified": path.stat().st_mtime,
        "quantization": header.quantization,
        "template": template,
        "capabilities": [name for name, has_it in abilities.items() if has_it],
        "header": {
            "general.architecture": header.architecture,
            "general.basename": header.text("general.basename") or header.text("general.name"),
            "general.parameter_count": sum(it.num_parameters for it in headers if it),
            **{key.format(header.architecture): n for key in keys if (n := header.number(key))},
        },
    }


if __name__ == "__main__":
    for name in sys.stdin.buffer.read().split(b"\0"):
        print(json.dumps(facts_of(Path(os.fsdecode(name)))), flush=True)
