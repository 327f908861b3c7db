"""Code that was built for another machine is run: at a lower level here, and for AArch64 under qemu-user."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from linked import run
from numpy.testing import assert_allclose

from einkern import aot
from einkern.runtime import cache, prebuilt
from einkern.runtime.image import Image


def softmax(x):
    return np.exp(x) / np.exp(x).sum(1, keepdims=True)


def slope(w, x):
    y = np.tanh(x @ w)
    return x.T @ (2 * y * (1 - y * y))


@pytest.fixture(params=[(np.matmul, (131, 150), (150, 77)), (softmax, (37, 203)), (slope, (45, 33), (70, 45))])
def case(request):
    """The op's name, its manifest, its arguments and its result: a tiled contraction, a row reduction, a gradient."""
    function, *shapes = request.param
    name = function.__name__.replace("matmul", "product")
    arrays = [np.random.default_rng(sum(shape)).normal(0, 0.3, shape).astype("float32") for shape in shapes]
    manifest = f'[[op]]\nname = "flow:{name}"\nargs = {[f"f32{list(shape)}" for shape in shapes]}'
    return name, manifest, arrays, function(*(array.astype("float64") for array in arrays))


def assert_close(found, wanted):
    assert_allclose(found, wanted, rtol=0, atol=4e-6 * np.abs(wanted).max())


def test_the_lowest_level(project, case):
    name, manifest, arrays, wanted = case
    project.build(manifest)
    assert_close(getattr(project.deploy(), name)(*arrays), wanted)


def on_aarch64(project, manifest, target, arrays, like):
    """The result of the built kernel, which is the JIT's. An exported one must give the same bits."""
    project.build(manifest + '\nsymbol = "exported"', [target])
    folder = prebuilt.Folder.open(project.kernels)
    image = Image.from_bytes(
        cache.load(folder.entry(bytes.fromhex(folder.signatures[0].trace), folder.cpus[0])).payload
    )
    Path("kernel.o").write_bytes(image.code)
    aot.export(project.manifest, "net", ["aarch64", target])
    objects = Path(__file__).with_name("driver.c"), "kernel.o", "net.o"
    run("aarch64-linux-gnu-gcc", "-static", "-I.", f"-DINPUTS={len(arrays)}", "-o", "driver", *objects, "-pthread")

    files = [f"array{slot}" for slot in range(len(arrays) + 2)]
    for file, array in zip(files, [*arrays, like, like], strict=True):
        array.tofile(file)
    run("qemu-aarch64", "./driver", image.workspace_bytes, image.scratch_bytes, *files)
    assert Path(files[-2]).read_bytes() == Path(files[-1]).read_bytes()
    return np.fromfile(files[-1], like.dtype).reshape(like.shape)


def test_aarch64(project, case, needs):
    needs("qemu-aarch64", "aarch64-linux-gnu-gcc")
    _, manifest, arrays, wanted = case
    assert_close(on_aarch64(project, manifest, "aarch64", arrays, np.full(wanted.shape, np.nan, "float32")), wanted)


def test_the_dot_products_of_aarch64(project, needs):
    needs("qemu-aarch64", "aarch64-linux-gnu-gcc")
    x, w = (np.random.default_rng(rows).integers(-128, 128, (rows, 100)).astype("int8") for rows in (19, 37))
    x[0] = w[0] = -128
    signed, unsigned = (x.astype(int), w.astype(int)), (x.view("uint8").astype(int), w.view("uint8").astype(int))
    wanted = np.stack([a @ b.T for a, b in (signed, unsigned, (unsigned[0], signed[1]), signed)]).astype("int32")
    manifest = '[[op]]\nname = "flow:narrow_products"\nargs = ["i8[19, 100]", "i8[37, 100]"]'
    found = on_aarch64(project, manifest, "aarch64+dotprod+bf16", [x, w], np.zeros_like(wanted))
    assert (found == wanted).all()


@pytest.mark.parametrize(("options", "outcome"), [([], "3 skipped"), (["--strict-tools"], "3 failed")])
def test_a_missing_emulator_is_a_skip_except_in_ci(tmp_path, options, outcome):
    command = [sys.executable, "-m", "pytest", "-rfs", "-p", "no:cacheprovider", f"{__file__}::test_aarch64", *options]
    printed = subprocess.run(command, env=os.environ | {"PATH": str(tmp_path)}, capture_output=True, text=True).stdout
    assert outcome in printed and "needs qemu-aarch64 and aarch64-linux-gnu-gcc on PATH" in printed
