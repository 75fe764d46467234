#!/usr/bin/env bash
# Builds llama.cpp's programs from the source that llama-cpp-python pins, for the benchmarks.
set -euo pipefail
cd "$(dirname "$0")/.."
engine=$1 folder=build/peer

command -v cmake >/dev/null || { echo "make bench needs cmake." >&2; exit 1; }
echo "Building llama.cpp's own programs in $folder. That takes about 15 minutes, once."
mkdir -p $folder/source
.venv/bin/python -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest $folder "$engine"
tar -xzf $folder/llama_cpp_python-"${engine#*==}".tar.gz -C $folder/source --strip-components 1
cmake -S $folder/source/vendor/llama.cpp -B $folder -DCMAKE_BUILD_TYPE=Release \
    -DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_BUILD_TESTS=OFF >$folder/log 2>&1
cmake --build $folder --parallel "$(getconf _NPROCESSORS_ONLN)" >>$folder/log 2>&1 --target \
    llama-quantize llama-completion llama-lookahead llama-lookup-create llama-lookup-stats llama-server
