"""Defines an op that no library has a kernel for, checks it against NumPy, and shows what the compiler made of it."""

import time
import timeit

import numpy as np

import einkern as ek


@ek.op
def l1_similarity(x, prototypes, scale):
    """How near each row of `x` is to each prototype, by L1 distance."""
    i, j, k = ek.indices("i j k")
    distance = ek.sum(ek.abs(x[i, k] - prototypes[j, k]), over=k)
    return ek.tensor((i, j), ek.exp(-scale * distance))


def l1_similarity_in_numpy(x, prototypes, scale):
    return np.exp(-scale * np.abs(x[:, None, :] - prototypes[None, :, :]).sum(axis=2))


def main():
    rng = np.random.default_rng(0)
    args = rng.standard_normal((512, 128), dtype=np.float32), rng.standard_normal((256, 128), dtype=np.float32), 0.01

    start = time.perf_counter()
    result = l1_similarity(*args)
    how = "compiled" if ek.cache_info().compiles else "loaded from the cache"
    print(f"first call, {how}: {time.perf_counter() - start:.3f} s")

    np.testing.assert_allclose(result, l1_similarity_in_numpy(*args), rtol=1e-5)
    print("the result matches NumPy")

    for name, function in [("NumPy", l1_similarity_in_numpy), ("einkern", l1_similarity)]:
        seconds = min(timeit.repeat(lambda function=function: function(*args), number=1, repeat=10))
        print(f"{name:8} {seconds * 1e3:7.2f} ms")

    print()
    print(l1_similarity.compile(*args).explain())


if __name__ == "__main__":
    main()
