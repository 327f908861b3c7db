#!/usr/bin/env bash
# Builds PyCUDA from its source release on a machine with no CUDA toolkit and no driver: install_pycuda.sh PYTHON
# The headers come from the wheels in einkern's `test` extra. It links against an empty libcuda, and so finds the real
# one, or the stand-in, by name.
set -euo pipefail
python=$(command -v "$1")
[[ $python = /* ]] || python=$PWD/$python
"$python" -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("pycuda"))' && exit

work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
cd "$work"
"$python" -m pip download --quiet --no-deps --no-build-isolation --no-binary pycuda "pycuda>=2025.1.2"
tar xf pycuda-*.tar.gz
gcc -shared -x c /dev/null -Wl,-soname,libcuda.so.1 -o libcuda.so

cd pycuda-*/
"$python" configure.py --no-cuda-enable-curand --cudadrv-lib-dir="$work" --cxxflags=-O0,-w --ldflags=-Xlinker,--no-as-needed,-L"$work",-lcuda \
    --cuda-root="$("$python" -c 'import nvidia.cu13; print(nvidia.cu13.__path__[0])')"
"$python" -m pip install --quiet --no-build-isolation .
