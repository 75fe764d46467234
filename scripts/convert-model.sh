#!/usr/bin/env bash
# Makes SmolLM3-3B in Q4_K_M, for the benchmarks. llama.cpp's converter needs torch, so it gets an
# environment of its own.
set -euo pipefail
cd "$(dirname "$0")/.."
output=$1 work=build/converting

echo "Fetching SmolLM3-3B (6 GB) and converting it. That takes about 10 minutes, once."
.venv/bin/python -m venv $work
$work/bin/python -m pip install --quiet torch==2.13.0 transformers==4.57.6 sentencepiece
$work/bin/hf download --quiet HuggingFaceTB/SmolLM3-3B --local-dir $work/SmolLM3-3B \
    --include '*.json' '*.jinja' 'model*.safetensors'
$work/bin/python build/peer/source/vendor/llama.cpp/convert_hf_to_gguf.py $work/SmolLM3-3B \
    --outtype f16 --outfile $work/f16.gguf 2>$work/log
build/peer/bin/llama-quantize $work/f16.gguf $work/q4.gguf Q4_K_M >>$work/log 2>&1
mkdir -p "$(dirname "$output")"
mv $work/q4.gguf "$output"
rm -r $work
