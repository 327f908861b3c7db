#!/usr/bin/env bash
# Builds a wheel of PyCUDA on a machine with no CUDA toolkit and no driver: build_pycuda.sh PYTHON FOLDER
# It has an environment of its own, with NVIDIA's headers, so it can run while another is being filled. It links against
# an empty libcuda, and so finds the real one, or the stand-in, by name.
set -euo pipefail
mkdir -p "$2"
folder=$(realpath "$2")
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
"$1" -m venv "$work/env"
python=$work/env/bin/python
cd "$work"
"$python" -m pip install --quiet --no-compile --upgrade "numpy>=2,<3" setuptools wheel \
    nvidia-cuda-{cccl,crt,profiler-api,runtime}=="13.0.*"
"$python" -m pip download --quiet --no-deps --no-build-isolation --no-binary pycuda "pycuda>=2025.1.2"
tar xf pycuda-*.tar.gz
gcc -shared -x c /dev/null -Wl,-soname,libcuda.so.1 -o libcuda.so

cd pycuda-*/
# Each of Boost.Python's 28 files parses the same headers. As one file they take a sixth of the time.
(cd bpl-subset/bpl_subset/libs/python/src && cat ./*.cpp ./*/*.cpp >all && rm ./*.cpp ./*/*.cpp && mv all all.cpp)
"$python" configure.py --no-cuda-enable-curand --cudadrv-lib-dir="$work" --cxxflags=-O0,-g0,-w --ldflags=-Xlinker,--no-as-needed,-L"$work",-lcuda \
    --cuda-root="$("$python" -c 'import nvidia.cu13; print(nvidia.cu13.__path__[0])')"
"$python" -m pip wheel --quiet --no-deps --no-build-isolation --wheel-dir "$folder" .
