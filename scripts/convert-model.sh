#!/usr/bin/env bash
# Makes a Q4_K_M file of a Hugging Face repository, for the benchmarks. llama.cpp's converter needs
# torch, so it gets an environment of its own.
set -euo pipefail
cd "$(dirname "$0")/.."
repository=$1 output=$2 work=build/converting

echo "Fetching $repository and converting it. That takes up to 10 minutes, once."
.venv/bin/python -m venv $work
$work/bin/python -m pip install --quiet torch==2.13.0 transformers==4.57.6 sentencepiece
$work/bin/hf download --quiet "$repository" --local-dir "$work/$repository" \
    --include '*.json' '*.jinja' 'merges.txt' 'model*.safetensors'
$work/bin/python build/peer/source/vendor/llama.cpp/convert_hf_to_gguf.py "$work/$repository" \
    --outtype f16 --outfile $work/f16.gguf 2>$work/log
build/peer/bin/llama-quantize $work/f16.gguf $work/q4.gguf Q4_K_M >>$work/log 2>&1
mkdir -p "$(dirname "$output")"
mv $work/q4.gguf "$output"
rm -r $work
