"""A command line for each further sampler, and for each way to change a model."""

SAMPLERS = [
    "--typical 0.5",
    "--top-n-sigma 0.7 --top-k 0 --min-p 0 --top-p 1",
    "--xtc-probability 0.7 --xtc-threshold 0.05",
    "--xtc-probability 0.7 --xtc-threshold 0.05 --temp 0",
    "--dry-multiplier 2",
    "--dry-multiplier 2 --temp 0 --dry-base 3 --dry-allowed-length 1 --dry-penalty-last-n 20",
    "--dry-multiplier 2 --temp 0 --dry-allowed-length 1 --dry-sequence-breaker a --dry-sequence-breaker \\n",
    "--dynatemp-range 0.8 --dynatemp-exp 0.3",
    "--mirostat 1 --mirostat-ent 1",
    "--mirostat 2 --mirostat-lr 0.4 --mirostat-ent 1",
    "--samplers min_p;adaptive_p --adaptive-target 0.2 --adaptive-decay 0.5",
    "--samplers temp;top-p --temp 0.4 --top-p 0.6",
    "--sampler-seq tk --top-k 2",
    "--logit-bias 100+3 --logit-bias 260-inf",
]
CHANGES = [
    "--rope-freq-base 300",
    "--rope-scaling linear --rope-scale 3",
    "--rope-freq-scale 0.4",
    "--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 128",
    "--rope-scaling yarn --rope-scale 4 --yarn-ext-factor 0.3 --yarn-attn-factor 1.5",
    "--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 64 --yarn-beta-fast 8 --yarn-beta-slow 4",
    "--override-kv llama.rope.freq_base=float:500,tokenizer.ggml.add_bos_token=bool:false",
    "--lora lora.gguf",
    "--lora-scaled lora.gguf:-0.5",
]
