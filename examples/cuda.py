"""Prints the CUDA C of an op, which needs the `cuda` extra but no GPU. Where there is a GPU, runs the op on it too."""

import pkgutil

import numpy as np

import einkern as ek

# With this folder on `sys.path`, `import cuda.bindings` finds this file. This leads it on to NVIDIA's package.
__path__ = pkgutil.extend_path([], "cuda")


@ek.op
def rms_norm(x, gain):
    i, j = ek.indices("i j")
    scale = ek.rsqrt(ek.mean(x[i, j] ** 2, over=j) + 1e-6)
    return ek.tensor((i, j), x[i, j] * scale * gain[j])


def main():
    rng = np.random.default_rng(0)
    x, gain = rng.standard_normal((64, 1024), dtype=np.float32), rng.standard_normal(1024, dtype=np.float32)
    print(rms_norm.compile(x, gain, target="sm_80").source)

    try:
        on_gpu = ek.to_device((x, gain), "cuda")
    except ek.DeviceError as problem:
        print(f"// Not run: {problem}")
        return
    result = rms_norm(*on_gpu)
    np.testing.assert_allclose(ek.to_device(result, "cpu"), rms_norm.reference(x, gain), rtol=1e-5)
    print(f"// The result, {result}, matches the interpreter.")


if __name__ == "__main__":
    main()
