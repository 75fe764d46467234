#!/usr/bin/env bash
# Sets up an aarch64 Python and llama.cpp in .arm, once, and tests our kernels there under qemu.
set -euo pipefail
cd "$(dirname "$0")/.."
arm=$PWD/.arm host=$PWD/.venv/bin/python

conda=$(command -v micromamba || command -v mamba) ||
    { echo "make test-arm needs micromamba or mamba." >&2; exit 1; }
for tool in qemu-aarch64 aarch64-linux-gnu-g++; do
    command -v $tool >/dev/null ||
        { echo "$tool is missing. On Debian: apt install qemu-user g++-aarch64-linux-gnu" >&2; exit 1; }
done

site=$arm/lib/python3.11/site-packages
if [ ! -e "$arm/ready" ]; then
    echo "Making $arm. Compiling llama.cpp for Arm takes 3 to 9 minutes, once."
    [ -e "$arm/bin/python3.11" ] || "$conda" create -y -q -p "$arm" --platform linux-aarch64 \
        --override-channels -c conda-forge python=3.11 openblas
    "$host" -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' \
        > "$arm/requirements.txt"
    # Like Apple's builds, this one has a BLAS library, which must leave our products alone.
    CMAKE_ARGS="$SHORT_BUILD -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
        -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
        -DCMAKE_STRIP=$(command -v aarch64-linux-gnu-strip) -DCMAKE_CXX_FLAGS_RELEASE=-O1 \
        -DGGML_NATIVE=off -DGGML_BLAS=on -DGGML_BLAS_VENDOR=OpenBLAS \
        -DBLAS_LIBRARIES=$arm/lib/libopenblas.so -DBLAS_INCLUDE_DIRS=$arm/include" \
        "$host" -m pip install -q --no-deps --no-cache-dir --no-binary llama-cpp-python --upgrade \
        --target "$site" "$(grep llama-cpp-python "$arm/requirements.txt")"
    # shellcheck disable=SC2046
    "$host" -m pip install -q --upgrade --target "$site" --python-version 3.11 --only-binary :all: \
        $(printf -- '--platform manylinux_2_%s_aarch64 ' 17 24 26 27 28 31 34) --platform manylinux2014_aarch64 \
        -r <(grep -v llama-cpp-python "$arm/requirements.txt") diskcache pytest pytest-timeout pytest-xdist hypothesis
    touch "$arm/ready"
fi

# Python takes this script for its own program, so the processes that it starts are emulated too.
cat > "$arm/bin/emulated" <<EOF
#!/bin/sh
exec qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu -E LD_LIBRARY_PATH="$arm/lib" \\
    -E PYTHONHOME="$arm" -E PYTHONPATH="$PWD" -0 "\$0" "$arm/bin/python3.11" "\$@"
EOF
chmod +x "$arm/bin/emulated"

export LOOKUP_ARM_PYTHON=$arm/bin/emulated
"$host" -m pytest -q --timeout 0 tests/kernels/emulated_arm.py "$@"
"$LOOKUP_ARM_PYTHON" -m pytest -q -n auto --maxprocesses 4 --timeout 0 \
    tests/kernels/test_products.py tests/kernels/test_attention.py -k "not larger and not ignore" "$@"
