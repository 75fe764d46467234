"""The flags of llama.cpp's programs that are no options here, and what becomes of each.

A flag is passed over only if that changes no answer and no safety. In these lists a flag has an "="
for each value that it takes.
"""

from typing import NamedTuple

from lookup_cli.llama.settings import Engine, Sampling


class Foreign(NamedTuple):
    num_values: int
    remark: str = ""  # For the note, or the cause of the refusal.
    is_refused: bool = False


def _passed_over(flags: str, remark: str = "") -> dict[str, Foreign]:
    return {it.rstrip("="): Foreign(it.count("="), remark) for it in flags.split()}


def _refused(flags: str, cause: str) -> dict[str, Foreign]:
    return {flag: it._replace(is_refused=True) for flag, it in _passed_over(flags, cause).items()}


def _fill_in(model: str) -> str:
    return f"-hf ggml-org/{model}-Q8_0-GGUF --port 8012 -b 1024 -ub 1024"


_SMALL_CODER = "-hfd ggml-org/Qwen2.5-Coder-0.5B-Q8_0-GGUF"
_GPT_OSS = "--port 8013 -ub 2048 -b 32768 -np 2 -c 262144 --temp 1 --top-p 1 --top-k 0 --min-p 0.01"
# Flags that stand for others.
SHORTHANDS = {
    "--usage": "--help",
    **{f"--fim-qwen-{n}b-default": _fill_in(f"Qwen2.5-Coder-{n}B") for n in (1.5, 3, 7)},
    **{
        f"--fim-qwen-{n}b-spec": f"{_fill_in(f'Qwen2.5-Coder-{n}B')} {_SMALL_CODER}"
        for n in (7, 14)
    },
    "--fim-qwen-30b-default": _fill_in("Qwen3-Coder-30B-A3B-Instruct"),
    "--embd-gemma-default": "-hf ggml-org/embeddinggemma-300M-qat-q4_0-GGUF --port 8011",
    "--gpt-oss-20b-default": f"-hf ggml-org/gpt-oss-20b-GGUF {_GPT_OSS}",
    "--gpt-oss-120b-default": f"-hf ggml-org/gpt-oss-120b-GGUF {_GPT_OSS}",
}
LOAD_FLAGS = ("-lm", "--load-mode")
LOAD_MODES = {
    "auto": "--mmap",
    "mmap": "--mmap",
    "mmap+mlock": "--mmap --mlock",
    "mlock": "--no-mmap --mlock",
    "none": "--no-mmap",
    "dio": "--no-mmap",
}

_NGRAM_TUNING = " ".join(
    f"--spec-ngram-{kind}{name}="
    for kind in ("", "simple-", "map-k-", "map-k4v-")
    for name in ("size-n", "size-m", "min-hits")
)
COMMON = {
    **_passed_over(
        """-C= --cpu-mask= -Cr= --cpu-range= --cpu-strict= --prio= -Cb= --cpu-mask-batch= -Crb=
        --cpu-range-batch= --cpu-strict-batch= --prio-batch= --numa=""",
        "Start it under taskset, numactl or nice for that.",
    ),
    **_passed_over(
        f"""--poll= --poll-batch= --perf --no-perf --warmup --no-warmup --simple-io --keep=
        --no-context-shift --repack -nr --no-repack --no-host -lzm= --lazy-mode= -dio --direct-io
        -ndio --no-direct-io --moe-cache-mib= --moe-cache-cpu-share= -dt= --defrag-thold= -bs
        --backend-sampling -kvu --kv-unified -no-kvu --no-kv-unified --verbose-prompt
        --log-disable --log-jsonl --no-log-jsonl --log-colors= -lv= --verbosity= --log-verbosity=
        --log-prefix --no-log-prefix --log-timestamps --no-log-timestamps
        -cd= --ctx-size-draft= --spec-draft-ctx-size= -td= --threads-draft= --spec-draft-threads=
        -tbd= --threads-batch-draft= --spec-draft-threads-batch= -Cd= --cpu-mask-draft=
        --spec-draft-cpu-mask= -Crd= --cpu-range-draft= --spec-draft-cpu-range= --cpu-strict-draft=
        --spec-draft-cpu-strict= --prio-draft= --spec-draft-prio= --poll-draft= --spec-draft-poll=
        -Cbd= --cpu-mask-batch-draft= --spec-draft-cpu-mask-batch= --cpu-strict-batch-draft=
        --spec-draft-cpu-strict-batch= --prio-batch-draft= --spec-draft-prio-batch=
        --poll-batch-draft= --spec-draft-poll-batch= -otd= --override-tensor-draft=
        --spec-draft-override-tensor= -cmoed --cpu-moe-draft --spec-draft-cpu-moe -ncmoed=
        --n-cpu-moe-draft= --spec-draft-n-cpu-moe= --spec-draft-ncmoe= --spec-draft-n-ubatch=
        --draft-p-split= --spec-draft-p-split= --spec-draft-backend-sampling
        --no-spec-draft-backend-sampling --spec-draft-sampling= --spec-ngram-mod-n-min=
        --spec-ngram-mod-n-max= --spec-ngram-mod-n-match= {_NGRAM_TUNING}"""
    ),
    **_refused("--version", "is no flag of a command; run `lookup --version`"),
    **_refused("-cl --cache-list", "is a command here; run `lookup models`"),
    **_refused("--completion-bash", "has another name; run `lookup --show-completion`"),
    **_refused("--context-shift", "no text is dropped to make room; leave it out, and raise -c"),
    **_refused("--rpc=", "a model runs on one machine here; for several, use llama-server"),
    **_refused(
        "--control-vector= --control-vector-scaled= --control-vector-layer-range==",
        "control vectors are not applied; leave it out, or use llama-server",
    ),
    **_refused(
        "-mu= --model-url= -dr= --docker-repo=", "only -hf downloads; fetch the file, and give -m"
    ),
    **_refused(
        "--ple= --shard=",
        "a model's shards must lie beside its first; join them with llama-gguf-split",
    ),
    **_refused(
        "--spec-synth-len= --spec-synth-rates=", "only real drafts are accepted; use `lookup stats`"
    ),
}
# llama.cpp's tools share one set of flags, so a line for its `create` or `stats` can hold these.
OF_ITS_TOOLS = {
    **{
        flag: Foreign(entry.kind is not bool)
        for name, entry in (Sampling.settings() | Engine.settings()).items()
        for flag in entry.spellings
        if entry.panel != "Many prompts"
        and name not in ("exact", "kernels", "packing", "override_kv")
    },
    **_passed_over(
        """--jinja --display-prompt --no-display-prompt -sys= --system-prompt= -n= --predict=
        --n-predict= -co= --color= -lcd= --lookup-cache-dynamic= --spec-draft-n-max= --draft=
        --draft-max= --spec-draft-n-min= --draft-min= --grammar= --grammar-file= -j= --json-schema=
        -jf= --json-schema-file="""
    ),
}
# vLLM's are among these.
OF_SERVERS = {
    **_passed_over(
        """--jinja --metrics --props --slots --no-slots -cb --cont-batching -nocb --no-cont-batching
        --cache-reuse= -ctxcp= --ctx-checkpoints= --swa-checkpoints= -cms= --checkpoint-min-step=
        --cache-idle-slots --no-cache-idle-slots -sps= --slot-prompt-similarity= --tags=
        --threads-http= -to= --timeout= --sse-ping-interval= --reuse-port --no-cors-credentials
        --no-skip-chat-parsing --no-mmproj --no-mmproj-auto
        --no-ui-mcp-proxy --no-webui-mcp-proxy -no-ag --no-agent
        --ui-mcp-proxy-allow-private-urls --allow-unauthenticated-tools --enable-prefix-caching
        --enable-auto-tool-choice --enable-chunked-prefill --disable-log-requests
        --tool-call-parser= --reasoning-parser="""
    ),
    **_passed_over("--kv-unified-per-slot=", "Any request may use all of -c."),
    **_passed_over("--log-prompts-dir=", "--log-requests FILE keeps requests."),
    **_passed_over("--slot-save-path=", "--prompt-cache DIR keeps prompts on disk."),
    **_passed_over(
        """-mm= --mmproj= -mmu= --mmproj-url= --mmproj-auto --mmproj-offload --no-mmproj-offload
        -mmdev= --mmproj-device= --image-min-tokens= --image-max-tokens= --mtmd-batch-max-tokens=
        --video-fps= --video-timestamp-interval= --video-ffmpeg-dir= --media-path=
        --media-allow-private-urls""",
        "Images, audio and video are not read.",
    ),
    **_passed_over(
        "--path= --ui-config= --webui-config= --ui-config-file= --webui-config-file=",
        "The page is our own.",
    ),
    **_refused(
        """--tools= --tools-runtime= --mcp-servers-config= --mcp-servers-json= -ag --agent
        --ui-mcp-proxy --webui-mcp-proxy""",
        "the server runs no tools; leave that to the client",
    ),
    **_refused("--connect --connect-code=", "the server opens no tunnel; use one such as ssh -L"),
    **_refused(
        "--cors-methods= --cors-headers= --cors-credentials",
        "a page that is let in may GET and POST with any header, and no cookie; leave it out",
    ),
    **_refused("--tts-lang= --tts-voice=", "no speech is made; use llama-server"),
    **_refused(
        "--vision-gemma-4b-default --vision-gemma-12b-default",
        "images are not read; for text alone, name the model with -hf",
    ),
    **_refused(
        "--no-jinja", "templates run in Jinja; for a built-in one, give --chat-template NAME"
    ),
    **_refused(
        "--skip-chat-parsing",
        "calls are always parsed; --reasoning-format none keeps reasoning in the content",
    ),
    **_refused("-sp --special", "an answer never shows its end token; leave it out"),
    **_refused(
        "--spm-infill", "/infill puts the prefix first; send a prompt of your own to /completion"
    ),
    **_refused(
        "--lora-init-without-apply", "adapters are fixed at the start; give only those that apply"
    ),
}
