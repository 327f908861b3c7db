"""`einkern export`: what it takes, what it refuses, and the files that it writes."""

import ctypes
import json
import os
import sys
import textwrap
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from linked import C_WARNINGS, FORTRAN, Linked, run

import einkern as ek
from einkern import aot
from einkern.aot.standalone import features, linking, sizes
from einkern.codegen.cpu import assemble
from einkern.codegen.cpu.function import Function
from einkern.codegen.cpu.values import Value, constant
from einkern.ir import formulas
from einkern.language.tree import flatten
from einkern.runtime import targets
from einkern.runtime.loader import Library

SCALE = '[[op]]\nname = "flow:scale"\nargs = ["f32[2]"]\n'


@pytest.fixture
def export(project):
    """`export(manifest, source)` adds `source` to flow.py, and gives that module and the linked functions."""

    def export(manifest, source="", out="kernels", for_targets=("cpu",)):
        with Path("flow.py").open("a") as file:
            file.write(f"\nimport numpy as np\n{textwrap.dedent(source)}")
        project.write(manifest)
        linked = Linked(out, aot.export(project.manifest, out, for_targets))
        return sys.modules["flow"], linked

    return export


def normal(*shape, dtype="float32"):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(dtype)


def test_irregular_ops_and_loops_at_every_size(project, export, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "irregular")
    names = "ranges", "writes", "order", "loop"
    entries = [f'[[op]]\nname = "flow:{name}"\nargs = ["f32[N,3]", "i64[N]"]\n' for name in names]
    flow, linked = export("".join(entries), f"from irregular_uses import {', '.join(names)}")
    for name in names:
        for count in (0, 1, 7, 300):
            x, ids = normal(count, 3), np.random.default_rng(0).integers(0, count or 1, count)
            linked.assert_same_bits(f"kernels_{name}", (count, x, ids), [getattr(flow, name)(x, ids)])


def test_nested_arguments_constants_and_several_results(export):
    manifest = """
        [[op]]
        name = "flow:mixed"
        args = [{ x = "bf16[2,3]", ys = ["f16[3]", "None", "u8[3]"] }, "float", "f64[]"]
        constants = { power = 3 }
        backward = true
    """
    source = """
        @ek.op
        def mixed(tree, rate, offset, *, power):
            y = tree["x"] ** power * rate
            return {"y": y, "best": ek.argmax(y, axis=1), "rest": (None, tree["ys"][0] * tree["ys"][2] + offset)}
    """
    flow, linked = export(manifest, source)
    header = " ".join(Path("kernels.h").read_text().split())
    inputs = (
        "const uint16_t *tree_x, const uint16_t *tree_ys_0, const uint8_t *tree_ys_2, double rate, const double *offset"
    )
    assert (
        f"int kernels_mixed({inputs}, uint16_t *result_y, int64_t *result_best, double *result_rest_1, void" in header
    )
    assert "const uint16_t *cotangent_y, const double *cotangent_rest_1, uint16_t *tree_x_gradient," in header
    assert "flow:mixed, with power=3." in header and "out result_best int64[2]" in header

    x, y, counts, offset = (
        normal(2, 3, dtype=ml_dtypes.bfloat16),
        normal(3, dtype="f2"),
        np.uint8([1, 2, 3]),
        np.ones(()),
    )

    def call(x, y, offset):
        return flow.mixed({"x": x, "ys": [y, None, counts]}, 0.5, offset, power=3)

    results = call(x, y, offset)
    linked.assert_same_bits("kernels_mixed", (x, y, counts, 0.5, offset), flatten(results)[0])
    gradients = ek.vjp(call, x, y, offset)[1](results | {"best": None})
    args = x, y, counts, 0.5, offset, results["y"], results["rest"][1]
    linked.assert_same_bits("kernels_mixed_backward", args, gradients)


def test_dynamic_extents_are_those_that_the_manifest_names(export):
    manifest = "".join(
        f'[[op]]\nname = "flow:outer"\nsymbol = "{symbol}"\nargs = ["f32[{a}]", "f32[{b}]"]\nbackward = {back}\n'
        for symbol, a, b, back in [("two", "T", "B", "true"), ("one", "N", "N", "false"), ("half", 3, "N", "false")]
    )
    source = """
        @ek.op(dynamic={"a": (0,), "b": (0,)})
        def outer(a, b):
            return ek.sin(a[::2, None] * b)
    """
    flow, linked = export(manifest, source)
    a, b = normal(3), normal(5)
    linked.assert_same_bits("two", (3, 5, a, b), [y := flow.outer(a, b)])
    linked.assert_same_bits("one", (5, b, b), [flow.outer(b, b)])
    linked.assert_same_bits("half", (5, a, b), [y])
    gradients = torch.func.vjp(flow.outer, torch.tensor(a), torch.tensor(b))[1](torch.tensor(y))
    linked.assert_same_bits("two_backward", (3, 5, a, b, y), gradients)
    header = Path("kernels.h").read_text()
    assert "float32[(T + 1) // 2, B]" in header and "float32[2, N]" in header and "int one(int64_t N, const" in header
    assert linked.status("two", 1 << 29, 1 << 29, None, None, None) == 1


def test_extents_that_the_trace_does_not_hold_for(export):
    manifest = """
        [[op]]
        name = "flow:positioned"
        args = ["f32[T]", "f32[16]"]
        [[op]]
        name = "flow:smoothed"
        args = ["f32[T]"]
    """
    source = """
        @ek.op(dynamic={"x": (0,)})
        def positioned(x, table):
            return x + table[: x.shape[0]]

        @ek.op(dynamic={"x": (0,)})
        def smoothed(x):
            i, k = ek.index("i", x.shape[0] - 2), ek.index("k", 3)
            return ek.tensor(i, ek.sum(x[i + k], over=k))
    """
    flow, linked = export(manifest, source)
    x, y = normal(17), np.empty(17, "float32")
    linked.assert_same_bits("kernels_positioned", (16, x, x), [flow.positioned(x[:16], x[:16])])
    linked.assert_same_bits("kernels_smoothed", (3, x), [flow.smoothed(x[:3])])
    assert linked.status("kernels_positioned", 17, x, x, y) == linked.status("kernels_smoothed", 1, x, y) == 1
    assert "minimum(T, 16)" in linked.message("kernels_positioned", 1)
    assert linked.message("kernels_smoothed", 1).endswith("and T - 2 >= 0")


def test_each_check_has_its_status(export):
    source = """
        @ek.op
        def share(x, at, among):
            return x[at] * (12 // among)
    """
    _, linked = export('[[op]]\nname = "flow:share"\nargs = ["f32[4]", "int", "int"]\nbackward = true', source)
    x, y = normal(4), normal(4)
    for at, among, cause in [(4, 1, "is outside axis 0"), (0, 0, "division or remainder by zero")]:
        status = linked.status("kernels_share", x, at, among, y)
        assert status >= 4 and status == linked.status("kernels_share_backward", x, at, among, x, y)
        assert cause in linked.message("kernels_share", status) and "(at flow.py:" in linked.message(
            "kernels_share", status
        )


def test_captured_arrays_are_stored_once_and_as_they_are_now(project, export):
    source = """
        W = np.random.default_rng(0).normal(size=(512, 512)).astype("float32")
        layer = ek.op(lambda x: x @ W.T)
    """
    entries = [f'[[op]]\nname = "flow:layer"\nsymbol = "rows{n}"\nargs = ["f32[{n},512]"]\n' for n in (6, 64)]
    flow, linked = export("".join(entries), source)
    assert flow.W.nbytes < Path("kernels.o").stat().st_size < 1.2 * flow.W.nbytes
    for rows in (6, 64, 6):
        linked.assert_same_bits(f"rows{rows}", [normal(rows, 512)], [flow.layer(normal(rows, 512))])
    flow.W *= 2
    _, linked = export(entries[0], out="again")
    linked.assert_same_bits("rows6", [normal(6, 512)], [2 * flow.layer(normal(6, 512))])


def test_names_that_a_language_has_taken(export, needs):
    wide = ", ".join(f"'f32[{1 << 31}]'" for _ in range(40))
    manifest = f"""
        [[op]]
        name = "flow:awkward"
        symbol = "Kernels"
        args = ["f32[N,I]", "f32[{"1," * 16}]", "bool[0]", "i16[2]", "i8[2]", "f32[2]", "f32[2]",
                {{ "*/ é" = "f32[2]", 1 = "int" }}]
        constants = {{ note = "*/ ??/ é \\\\" }}
        backward = true
        [[op]]
        name = "flow:first"
        symbol = "{"s" * 53}"
        args = [{wide}]
    """
    source = """
        @ek.op(dynamic={"n": (0, 1)})
        def awkward(n, double, new, threads, SIZE_MAX, _, c_float, größe, *, note):
            return n[1:] * 2, double

        first = ek.op(lambda *with_a_name_that_is_longer_than_any_that_fortran_would_allow_of_us: 1)
    """
    export(manifest, source)
    Path("both.c").write_text('#include <complex.h>\n#include "kernels.h"\n#include "kernels.h"\n')
    run("cc", "-std=c99", "-pedantic", "-Wstrict-prototypes", *C_WARNINGS, "-fsyntax-only", "both.c")
    Path("link.cpp").write_text('#include "kernels.h"\nint main() { return !Kernels_workspace(1, 1, 1); }')
    run("c++", "-std=c++11", "-pedantic", *C_WARNINGS, "link.cpp", "kernels.o", "-pthread")
    run("./a.out")
    needs("gfortran")
    run(*FORTRAN, "-fsyntax-only", "kernels.f90")
    assert Path("kernels_module.mod").exists()


def test_two_objects_in_one_program(project, needs):
    project.write(SCALE)
    for out in ("one", "deep/two.o"):
        assert project.command("export", "kernels.toml", "--out", out, "-t", project.lowest).exit_code == 0
    Path("main.c").write_text("""
        #include "one.h"
        #include "deep/two.h"
        int main(void) {
            float x[] = {1, 2}, y[2];
            return one_scale(x, y, 0, 0) || two_scale(y, x, 0, 0) || x[0] != 36 || x[1] != 72;
        }
    """)
    run("cc", *C_WARNINGS, "main.c", "one.o", "deep/two.o", "-pthread")
    run("./a.out")
    needs("gfortran")
    Path("main.f90").write_text("use one\nuse two\nif (one_old_cpu /= two_old_cpu) error stop\nend")
    run(*FORTRAN, "one.f90", "deep/two.f90", "main.f90", "one.o", "deep/two.o", "-pthread")
    run("./a.out")


def test_the_same_bytes_from_anywhere_with_no_compiler(project, tmp_path):
    project.write(SCALE + '[[op]]\nname = "einkern.nn:embedding"\nargs = ["i64[5]", "f32[9,4]"]\nbackward = true')
    exported = aot.export("kernels.toml", "here/kernels", project.lowest)
    (tmp_path / "moved").mkdir()
    for name in ("flow.py", "kernels.toml"):
        Path(name).rename(tmp_path / "moved" / name)
    words = "export", "moved/kernels.toml", "-o", tmp_path / "there/kernels", "-t", project.lowest, "-j", 1, "--json"
    printed = run(sys.executable, "-m", "einkern", *words, env=os.environ | {"PATH": "", "PYTHONHASHSEED": "7"})
    assert json.loads(printed) == [function._asdict() for function in exported]
    assert sorted(files := project.files(tmp_path / "here")) == ["kernels.f90", "kernels.h", "kernels.o"]
    assert files == project.files(tmp_path / "there")


@pytest.mark.parametrize(
    ("manifest", "options", "cause"),
    [
        (SCALE + 'symbol = "2fast"', [], "op 1 (flow:scale): the symbol '2fast' is no identifier"),
        (SCALE + 'symbol = "größe"', [], "is no identifier"),
        (SCALE + 'symbol = "int"', [], "the symbol 'int' means something else"),
        (SCALE + 'symbol = "malloc"', [], "the symbol 'malloc' would replace that of the C library"),
        (SCALE + 'symbol = "tanh"', [], "the symbol 'tanh' would replace"),
        (SCALE + 'symbol = "kernels_old_cpu"', [], "is that of a status in the Fortran module"),
        (SCALE + 'symbol = "Workspace"', [], "the symbol 'Workspace' means something else"),
        (SCALE + f'symbol = "{"s" * 54}"', [], "_workspace' has more than the 63 characters"),
        (SCALE + "symbol = 3", [], "`symbol` must be a string"),
        (SCALE * 2, [], "op 2 (flow:scale): op 1 has the symbol kernels_scale too; give it a name of its own"),
        (f'{SCALE}symbol = "f"\n{SCALE}symbol = "F"', [], "op 1 has the symbol F as f, and Fortran ignores case"),
        (f'{SCALE}symbol = "f"\n{SCALE}symbol = "f_error"', [], "op 1 has the symbol f_error too"),
        (SCALE.replace("[2]", "[2,3] strides (1,2)"), [], "leave out `strides`"),
        (SCALE.replace("[2]", "[N]"), [], "does not declare it in `dynamic=`"),
        (
            SCALE.replace("f32", "i32") + "backward = true",
            [],
            "`backward` needs an argument that is an array of floats",
        ),
        (SCALE.replace("scale", "foreign"), [], "it calls the `ek.scalar` function twice"),
        (SCALE, ["-t", "sm_80"], "sm_80 is a GPU"),
        ('targets = ["x86-64-v3", "aarch64"]\n' + SCALE, [], "an object file is for one architecture"),
        (SCALE, ["-t", "pentium"], "unknown target 'pentium'"),
        (SCALE, ["-o", "out/my-kernels"], "'my-kernels' is no identifier"),
        (SCALE, ["-o", "out/"], "names only a folder"),
        (SCALE, ["-o", "out/mine"], "mine.f90 is not from `einkern export`"),
        (SCALE, ["-o", "out/mine.f90/kernels"], "cannot write to"),
    ],
)
def test_what_cannot_be_exported_gets_one_line_and_changes_nothing(project, manifest, options, cause):
    if "foreign" in manifest:
        with Path("flow.py").open("a") as file:
            file.write("@ek.scalar\ndef twice(x):\n    return 2 * x\nforeign = ek.op(lambda x: twice(x))\n")
    project.write(SCALE)
    aot.export("kernels.toml", "out/kernels", project.lowest)
    Path("out/mine.f90").write_text("program mine\nend program\n")
    before = project.files(Path("out"))
    project.write(manifest)
    result = project.command("export", "kernels.toml", "--out", "out/kernels", *options)
    assert result.exit_code == 1 and cause in result.output and len(result.output.splitlines()) == 1
    assert project.files(Path("out")) == before


def test_a_full_disk_leaves_all_three_files(project, monkeypatch):
    project.write(SCALE)
    aot.export("kernels.toml", "out/kernels", project.lowest)
    before, write = project.files(Path("out")), Path.write_bytes

    def fill_up(path, content):
        write(path, content)
        if content.startswith(b"!"):
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    project.write(SCALE.replace("[2]", "[3]"))
    with pytest.raises(ek.EinkernError, match="No space left"):
        aot.export("kernels.toml", "out/kernels", project.lowest)
    assert project.files(Path("out")) == before


def test_weights_beyond_what_a_linker_can_place(export, monkeypatch):
    monkeypatch.setattr(linking, "_MOST_DATA_BYTES", 1 << 20)
    with pytest.raises(aot.ManifestError, match="take 2 MiB, and an object file has room for 1; pass the largest"):
        export(SCALE.replace("scale", "big"), "big = ek.op(lambda x: x[0] * np.arange(1 << 18))")


def test_build_ignores_the_symbol(project):
    project.build(SCALE + 'symbol = "not for C"')
    assert project.deploy().scale(np.ones(2, "float32")).tolist() == [6, 6]


@pytest.mark.parametrize("name", ["x86-64-v3+vnni", "x86-64-v4+vnni+bf16+amx", "aarch64+dotprod+bf16"])
def test_an_object_asks_the_cpu_for_all_that_a_target_has(name):
    target = targets.target_named(name)
    assert set(features.tested(target)) == set(target.features.replace("+", "").split(",")) - {"sse2"}


def test_the_richest_target_here_runs_its_dot_products(project, export, monkeypatch):
    """Which that is depends on the CPU, as do the bits of a sum at this precision."""
    names = ["aarch64", "aarch64+dotprod+bf16", "x86-64-v2", "x86-64-v3", "x86-64-v3+vnni", "x86-64-v4+vnni+bf16"]
    runnable = [name for name in names if not targets.missing_features(targets.target_named(name))]
    source = """
        WEIGHT = np.random.default_rng(0).normal(size=(32, 32, 3, 3)).astype("float32")

        @ek.op(precision="medium")
        def both(x, a):
            return ek.nn.conv2d(x, WEIGHT, padding=1), a.astype("int32") @ a.astype("int32").T
    """
    manifest = '[[op]]\nname = "flow:both"\nargs = ["f32[32,5,5]", "i8[20,64]"]\n'
    flow, linked = export(manifest, source, for_targets=runnable)
    monkeypatch.setenv("EINKERN_TARGET", runnable[-1])
    x, a = normal(32, 5, 5), (40 * normal(20, 64)).clip(-128, 127).astype("int8")
    linked.assert_same_bits("kernels_both", (x, a), [flow.both(x, a)[0], a.astype("int32") @ a.T])


def test_sizes_in_an_object_are_pythons_or_overflow():
    target, given = targets.host_target(), [Value(f"%x{n}", "i64") for n in range(3)]
    lasts = {
        op: [op, *range(1 if op in ("abs", "not", "cast") else 3 if op == "where" else 2)] for op in formulas.FUNCTIONS
    }
    lasts["sum"] = ["sum", 5, [0, 3], [1, -2]]
    spelled = {op: [["symbol", 0], ["symbol", 1], ["symbol", 2], last] for op, last in lasts.items()}
    texts = [f'target triple = "{target.triple}"']
    for op, formula in spelled.items():
        f = Function(target)
        f.leave(sizes.evaluate(f, formula, given, "overflow"), "overflow")
        texts.append(f.definition(f"i64 @of_{op}({', '.join(map(str, given))})", constant(-99, "i64")))
    library = Library(assemble("\n".join(texts), target), [f"of_{op}" for op in spelled])
    numbers = -7, -2, 0, 1, 3, 6, 1 << 62
    for op, formula in spelled.items():
        function = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(library.address(f"of_{op}"))
        for symbols in ((a, b, 4) for a in numbers for b in numbers[:-1]):
            exact = formulas.evaluate(formula, symbols)
            assert function(*symbols) == (exact if -(1 << 63) <= exact < 1 << 63 else -99), (op, symbols)
