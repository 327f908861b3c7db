import collections
import re
import sys

import numpy as np
import processes
import pytest
from numpy.testing import assert_array_equal

import einkern as ek
from einkern.runtime.targets import missing_features, target_named

TRIPLE = """
    print(ek.op(lambda x: x * 3)(np.ones(2)).tolist(), *ek.cache_info())
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("EINKERN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def counts_since(before):
    return tuple(now - then for now, then in zip(ek.cache_info(), before, strict=True))


def test_a_second_process_needs_no_compiler(folder):
    assert processes.run(TRIPLE, PATH="") == "[3.0, 3.0] 1 0"
    loaded = "    import sys; print([m for m in sys.modules if m.startswith(('einkern.compiler', 'einkern.codegen'))])"
    assert processes.run(TRIPLE + loaded, PATH="", EINKERN_NUM_THREADS=16) == "[3.0, 3.0] 0 1\n[]"


def test_an_edited_helper_gives_the_new_result(folder, tmp_path):
    code = "import helper; print(ek.op(lambda x: helper.f(x))(np.ones(1))[0])"
    for gain in (2.0, 5.0):
        (tmp_path / "helper.py").write_text(f"GAIN = {gain}\ndef f(x): return x * GAIN")
        assert processes.run(code, cwd=tmp_path, PYTHONDONTWRITEBYTECODE=1) == str(gain)


def test_writers_that_race(folder):
    for process in [processes.start(TRIPLE) for _ in range(3)]:
        assert processes.finish(process).startswith("[3.0, 3.0]")
    assert not list(folder.glob("*.partial"))
    assert processes.run(TRIPLE) == "[3.0, 3.0] 0 1"


def test_a_writer_that_is_killed(folder):
    die_mid_write = """
    import os, pathlib
    def write_half(path, data, write=pathlib.Path.write_bytes):
        write(path, data[: len(data) // 2])
        os._exit(0)
    pathlib.Path.write_bytes = write_half
    """
    assert processes.run(die_mid_write + TRIPLE) == ""
    assert processes.run(TRIPLE) == "[3.0, 3.0] 1 0"


def test_a_damaged_entry_is_compiled_again_and_mended(folder):
    x, before = np.ones(2), ek.cache_info()
    ek.op(lambda x: x * 3)(x)
    for path in folder.iterdir():
        path.write_bytes(path.read_bytes()[:-100])
    for expected in [(2, 0), (2, 1)]:
        assert_array_equal(ek.op(lambda x: x * 3)(x), 3 * x)
        assert counts_since(before) == expected


def test_a_folder_that_cannot_be_written(folder, monkeypatch, capsys):
    folder.write_text("a file, which stops root too")
    monkeypatch.setenv("EINKERN_LOG", "1")
    assert_array_equal(ek.op(lambda x: x * 3)(np.ones(2)), [3, 3])
    assert "not cached" in capsys.readouterr().err


def test_code_for_another_machine_is_never_loaded(folder):
    x, before = np.ones(2), ek.cache_info()
    triple = ek.op(lambda x: x * 3)
    for target in ("x86-64-v4", "aarch64"):
        assert target_named(target).triple in triple.compile(x, target=target).source
    assert_array_equal(triple(x), 3 * x)
    assert counts_since(before) == (3, 0)


def test_a_lower_target_runs_what_was_compiled_for_it(folder):
    lowest = next(name for name in ("x86-64-v2", "aarch64") if not missing_features(target_named(name)))
    ek.op(lambda x: x * 3).compile(np.ones(2), target=lowest)
    assert processes.run(TRIPLE, EINKERN_TARGET=lowest) == "[3.0, 3.0] 0 1"


def test_compiling_from_specs_serves_the_call(folder):
    traces, before = [], ek.cache_info()
    product = ek.op(lambda a, b, gain: traces.append(a) or a @ b * gain)
    compiled = product.compile(ek.spec((3, 4), "float32"), ek.spec([4, 5], np.float32), 0.0)
    a, b = np.ones((3, 4), "float32"), np.ones((4, 5), "float32")
    assert_array_equal(product(a, b, 2.0), a @ b * 2)
    assert_array_equal(product.reference(a, b, 2.0), a @ b * 2)
    assert counts_since(before) == (1, 0) and len(traces) == 1
    assert "einkern_run" in compiled.source
    assert "a=float32[3,4], b=float32[4,5], gain=float" in compiled.explain()
    assert all(kernel.name in compiled.explain() for kernel in compiled.kernels)


def test_looking_inside_a_disk_hit(folder):
    before = ek.cache_info()
    first, second = (ek.op(lambda x: ek.sum(x * x, axis=0)).compile(ek.spec((9, 40), "float32")) for _ in range(2))
    assert (second.source, second.workspace_bytes) == (first.source, first.workspace_bytes)
    assert counts_since(before) == (1, 1)


def test_the_reference_needs_no_compiler(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "einkern.compiler.pipeline", None)
    assert_array_equal(ek.op(lambda x: x * 3).reference(np.ones(2)), [3, 3])
    assert not folder.exists()


def test_the_log_has_one_line_for_each_compile(folder, monkeypatch, capsys):
    @ek.op
    def scale(x, y, *, gain=2):
        return x * y * gain

    monkeypatch.setenv("EINKERN_LOG", "1")
    for x, constants in [(np.ones(2), {}), (np.ones(2), {}), (np.ones(3), {}), (np.ones(3), {"gain": 3})]:
        scale(x, 1.0, **constants)
    monkeypatch.setenv("EINKERN_LOG", "0")
    scale(np.ones(4), 1.0)
    assert re.sub(r"\d+\.\d+ s", "T", capsys.readouterr().err).splitlines() == [
        "einkern: compiled scale in T: first signature (x=float64[2], y=float)",
        "einkern: compiled scale in T: x changed from float64[2] to float64[3]",
        "einkern: compiled scale in T: gain changed from its default to 3",
    ]


def test_the_log_ignores_the_traces_that_a_dynamic_op_discards(folder, monkeypatch, capsys):
    monkeypatch.setenv("EINKERN_LOG", "1")
    ek.op(lambda x: ek.tanh(x @ x.T).sum(1), dynamic={"x": 0})(np.ones((5, 3)))  # traced again, for a smaller N
    assert capsys.readouterr().err.endswith(" s: first signature (x=float64[N,3])\n")


def test_a_failed_trace_is_not_remembered():
    failures = [RuntimeError("once")]

    @ek.op
    def flaky(x):
        if failures:
            raise failures.pop()
        return x + 1

    with pytest.raises(RuntimeError, match="once"):
        flaky(np.ones(2))
    assert_array_equal(flaky(np.ones(2)), [2, 2])


def test_the_key_ignores_the_names_of_indices_and_the_addresses_of_captured_arrays():
    def op(name, kept):
        def body(x):
            for _ in range(3):
                table = np.arange(4, dtype="float32")
                x = ek.tanh(x * table + 0.4321)
                kept.append(table)
                del table
            i = ek.index(name)
            return ek.sum(x[i], over=i)

        return ek.op(body)

    before = ek.cache_info()
    for name, kept in (("i", collections.deque(maxlen=0)), ("i", []), ("row", [])):
        op(name, kept)(np.ones(4, "float32"))
    assert ek.cache_info() == (before.compiles + 1, before.disk_hits + 2)
