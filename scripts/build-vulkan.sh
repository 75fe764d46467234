#!/usr/bin/env bash
# Builds ggml's Vulkan backend as a library that GGML_BACKEND_PATH can name, for `make test-gpu`.
# Mesa's software device then stands in for a GPU.
set -euo pipefail
cd "$(dirname "$0")/.."
folder=build/vulkan

command -v glslc >/dev/null ||
    { echo "make test-gpu needs Debian's glslc, libvulkan-dev and spirv-headers." >&2; exit 1; }
conda=$(command -v micromamba || command -v mamba || command -v conda) ||
    { echo "make test-gpu needs micromamba, mamba or conda." >&2; exit 1; }

echo "Building ggml's Vulkan backend in $folder. That takes about 5 minutes, once."
mkdir -p $folder
# Debian 12's headers are too old for ggml, and its Mesa crashes on experts.
[ -d $folder/mesa ] || "$conda" create -y -q -p "$PWD/$folder/mesa" --override-channels \
    -c conda-forge libvulkan-headers mesa-lavapipe >$folder/conda-log
# The device does all the arithmetic, so the C++ around it needs no optimizing.
cmake -S build/peer/source/vendor/llama.cpp -B $folder -DCMAKE_BUILD_TYPE=Release \
    -DCMAKE_CXX_FLAGS_RELEASE="-O0 -DNDEBUG" -DGGML_VULKAN=ON -DGGML_BACKEND_DL=ON -DGGML_NATIVE=OFF \
    -DVulkan_INCLUDE_DIR="$PWD/$folder/mesa/include" -DLLAMA_BUILD_COMMON=OFF \
    -DCMAKE_SKIP_RPATH=ON >$folder/log 2>&1
cmake --build $folder --parallel "$(getconf _NPROCESSORS_ONLN)" --target ggml-vulkan >>$folder/log 2>&1
