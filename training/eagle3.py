"""Train a small EAGLE-3 head for a Llama GGUF on its own answers, and write it as a GGUF.

It needs PyTorch: pip install ".[train]"
Training runs for a fixed time, so a faster machine gets a better head. On a model as small as
SmolLM2-135M, the head costs more than it saves.
"""

import argparse
import random
import time
from pathlib import Path

import gguf
import numpy as np
import torch
from head_lessons import Lesson, lessons
from torch import Tensor, nn
from torch.nn import functional

from lookup_cli.models.convert import write_gguf
from lookup_cli.models.hub import fetch_model

DRAFT_VOCABULARY = 8192
WRITING_SHARE = 0.45  # Of the time. The rest is for training.
NUM_HELD_OUT, LESSONS_A_STEP, LEARNING_RATE = 32, 4, 1.5e-3
EPSILON = 1e-5


class Main:
    """What the head takes from its model."""

    def __init__(self, path: Path) -> None:
        reader = gguf.GGUFReader(path)
        self.fields = reader.fields
        self._tensors = {tensor.name: tensor for tensor in reader.tensors}
        self.embeddings = self.weights("token_embd")
        self.width, num_layers = self.embeddings.shape[1], self.setting("block_count")
        self.layers = [2, num_layers // 2, num_layers - 1]

    def setting(self, key: str) -> int:
        return self.fields[f"llama.{key}"].contents()

    def weights(self, name: str) -> Tensor:
        tensor = self._tensors.get(f"{name}.weight") or self._tensors["token_embd.weight"]
        return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))


class Head(nn.Module):
    """Its parts have llama.cpp's names."""

    def __init__(self, main: Main, taught: list[Lesson]) -> None:
        super().__init__()
        width, inner = main.width, main.setting("feed_forward_length")
        self.size = width // main.setting("attention.head_count")
        keys = self.size * main.setting("attention.head_count_kv")
        self.embeddings, self.base = main.embeddings, main.setting("rope.freq_base")
        self.fc = nn.Linear(3 * width, width, bias=False)
        shapes = {"attn_q": (2 * width, width), "attn_output": (width, width)}
        shapes |= {"attn_k": (2 * width, keys), "attn_v": (2 * width, keys)}
        shapes |= {"ffn_gate": (width, inner), "ffn_up": (width, inner), "ffn_down": (inner, width)}
        parts: dict[str, nn.Module] = {n: nn.Linear(*s, bias=False) for n, s in shapes.items()}
        parts |= {n: nn.RMSNorm(width, EPSILON) for n in ("attn_norm", "attn_norm_2", "ffn_norm")}
        self.block, self.output_norm = nn.ModuleDict(parts), nn.RMSNorm(width, EPSILON)
        # A few dimensions of a hidden state dwarf the rest.
        some = np.concatenate([lesson.features for lesson in taught[:200]]).astype(np.float32)
        self.scales = torch.tensor(1 / np.sqrt(np.mean(some**2, axis=0)))
        counts = np.zeros(len(main.embeddings))
        for lesson in taught:
            np.add.at(counts, lesson.likely, lesson.chances)
        self.d2t = torch.tensor(np.sort(np.argsort(-counts)[:DRAFT_VOCABULARY]))
        self.t2d = torch.full([len(counts)], -1)
        self.t2d[self.d2t] = torch.arange(len(self.d2t))
        self.output = main.weights("output")[self.d2t]

    def forward(self, tokens: Tensor, states: Tensor) -> Tensor:
        block, states = self.block, self.block["attn_norm_2"](states)
        both = torch.cat([block["attn_norm"](self.embeddings[tokens]), states], dim=-1)
        queries, keys, values = (
            block[f"attn_{name}"](both).unflatten(-1, (-1, self.size)).transpose(0, 1)[None]
            for name in "qkv"
        )
        attended = functional.scaled_dot_product_attention(
            self._rotated(queries), self._rotated(keys), values, is_causal=True, enable_gqa=True
        )
        states = states + block["attn_output"](attended[0].transpose(0, 1).flatten(1))
        normed = block["ffn_norm"](states)
        gated = functional.silu(block["ffn_gate"](normed)) * block["ffn_up"](normed)
        return states + block["ffn_down"](functional.dropout(gated, 0.1, self.training))

    def _rotated(self, heads: Tensor) -> Tensor:
        speeds = self.base ** -(torch.arange(0, self.size, 2) / self.size)
        angles = torch.outer(torch.arange(heads.shape[-2]), speeds)
        pairs = torch.view_as_complex(heads.unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * torch.polar(torch.ones(1), angles)).flatten(-2)

    def tried_on(self, lesson: Lesson) -> tuple[Tensor, Tensor]:
        """Return the loss, and whether each first guess was the model's likeliest token."""
        features = torch.tensor(lesson.features).float() * self.scales
        fused = self.fc(functional.dropout(features, 0.1, self.training))
        after = self(torch.tensor(lesson.tokens[1:-1]).long(), fused[:-1])[-len(lesson.likely) :]
        scores = functional.log_softmax(self.output_norm(after) @ self.output.T, dim=-1)
        wanted = self.t2d[torch.tensor(lesson.likely).long()]
        chances = torch.tensor(lesson.chances) * (wanted >= 0)
        loss = -(chances * scores.gather(1, wanted.clamp(min=0))).sum()
        # For its later guesses it reads its own state, which must be like the one that it replaces.
        likeness = functional.cosine_similarity(after, fused[-len(after) :].detach())
        return loss + 2 * (1 - likeness).sum(), scores.argmax(dim=-1) == wanted[:, 0]


def train(head: Head, taught: list[Lesson], held_out: list[Lesson], seconds: float) -> None:
    optimizer = torch.optim.AdamW(
        head.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True
    )
    started, num_reports, rng = time.monotonic(), 0, random.Random(0)
    while num_reports < 10:
        progress = min(1, (time.monotonic() - started) / seconds)
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(0.01 + progress / 0.02, 1 - progress)
        for lesson in rng.sample(taught, LESSONS_A_STEP):
            head.tried_on(lesson)[0].backward()
        nn.utils.clip_grad_norm_(head.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if 10 * progress >= num_reports + 1:
            num_reports += 1
            with torch.no_grad():
                hits = torch.cat([head.eval().tried_on(lesson)[1] for lesson in held_out])
            print(
                f"{progress:.0%}: {hits.float().mean():.1%} of first guesses are right", flush=True
            )
            head.train()


def write(head: Head, main: Main, path: Path) -> None:
    writer = gguf.GGUFWriter(path, "eagle3")
    writer.add_name(path.stem)
    for name, field in main.fields.items():
        if name.startswith(("llama.", "tokenizer.")) and name != "llama.block_count":
            key = name.replace("llama.", "eagle3.", 1)
            writer.add_key_value(key, field.contents(), *field.types)
    writer.add_block_count(1)
    writer.add_array("eagle3.target_layers", main.layers)
    writer.add_uint32("eagle3.target_hidden_size", main.width)
    writer.add_bool("eagle3.norm_before_fc", True)
    writer.add_bool("eagle3.norm_before_residual", True)
    tensors = {name.replace("block.", "blk.0."): value for name, value in head.state_dict().items()}
    tensors |= {"output.weight": head.output, "enc.output_norm.weight": head.scales}
    for name, tensor in tensors.items():
        kind = gguf.GGMLQuantizationType["Q8_0" if tensor.ndim == 2 else "F32"]
        writer.add_tensor(name, gguf.quantize(tensor.numpy(), kind), raw_dtype=kind)
    writer.add_tensor("d2t", head.d2t.numpy())
    write_gguf(writer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="such as eagle3-small.gguf")
    parser.add_argument("--model", type=Path, help="by default SmolLM2-135M-Instruct")
    parser.add_argument("--minutes", type=float, default=25)
    options = parser.parse_args()
    if options.output.exists() or not options.output.parent.is_dir():
        parser.error(f"{options.output}: exists already, or its folder does not")
    path = options.model or fetch_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    model, seconds = Main(path), 60 * options.minutes
    taught = lessons(path, model.layers, WRITING_SHARE * seconds)
    print(f"The model wrote {sum(len(lesson.likely) for lesson in taught):,} tokens.", flush=True)
    torch.manual_seed(0)
    head, split = Head(model, taught), min(NUM_HELD_OUT, len(taught) // 4)
    train(head, taught[split:], taught[:split], (1 - WRITING_SHARE) * seconds)
    write(head, model, options.output)


if __name__ == "__main__":
    main()
