"""What NVIDIA's own compilers make of the generated code. None of this needs a GPU or a driver."""

import operator
import os
import re
import shutil
import subprocess
import sys

import irregular_cases
import lean_cases
import pytest
from processes import ROOT, run
from workloads import suite

import einkern as ek
from einkern.codegen import cuda
from einkern.codegen.cuda.nvrtc import compile_with_log
from einkern.ir.gpu import GpuTarget
from einkern.runtime.cuda.image import Code

WORKLOADS = {workload.name: workload for workload in suite()}


@pytest.fixture
def logs(monkeypatch, tmp_path):
    """What NVRTC and ptxas say of each compile."""
    logs = []

    def assemble(source, target):
        code, log = compile_with_log(source, target, ["--ptxas-options=-v", "--no-cache"])
        logs.append(log)
        return code

    monkeypatch.setenv("EINKERN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cuda, "assemble", assemble)
    return logs


def compile_workload(name, target, dtype="float32"):
    workload = WORKLOADS[name]

    def train(*arrays):
        out, pullback = ek.vjp(workload.ours, *arrays)
        return out, pullback(out)

    op = ek.op(train if workload.backward else workload.ours)
    return op.compile(*(ek.spec(shape, dtype) for shape in workload.shapes), target=target)


def tool(name):
    """From NVIDIA's wheels, or else from a toolkit."""
    folders = [*(f"{entry}/nvidia/cu13/bin" for entry in sys.path), *os.get_exec_path()]
    return shutil.which(name, path=os.pathsep.join(folders))


def assert_clean(compiled, log):
    spills = re.findall(r"(\d+) bytes spill stores", log)
    assert len(spills) >= len({kernel.name for kernel in compiled.kernels}) and set(spills) == {"0"}
    assert "warning" not in log


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads_at_full_size_do_not_spill(logs, name, target):
    assert_clean(compile_workload(name, target), *logs)


@pytest.mark.parametrize(
    ("name", "target", "dtype", "uses_tensor_cores"),
    [
        ("linear_gelu", "sm_80", "float16", True),
        ("conv3x3", "sm_90", "bfloat16", True),
        ("conv1x1", "sm_75", "bfloat16", False),
        ("matmul", "sm_80", "float64", False),
    ],
)
def test_other_dtypes(logs, name, target, dtype, uses_tensor_cores):
    compiled = compile_workload(name, target, dtype)
    assert_clean(compiled, *logs)
    assert ("mma_sync" in compiled.source) == uses_tensor_cores


def test_every_helper_and_cast(logs):
    def everything(*arrays):
        operators = [operator.add, operator.mul, operator.sub, operator.floordiv, operator.mod, operator.pow]
        functions = [*operators, ek.minimum, ek.maximum, lambda a, _: abs(a), lambda a, _: ek.sigmoid(a)]
        casts = [a.astype(b.dtype) for a in arrays for b in arrays]
        shifts = [shift(a, a[0]) for a in arrays[:2] for shift in (operator.lshift, operator.rshift)]
        padded = [ek.tensor(i := ek.index("i", 16), a.padded(0)[i - 4]) for a in arrays]
        writes = arrays[1].at[arrays[0]]
        atomics = [write(arrays[1], mode="drop") for write in (writes.add, writes.max, writes.min)]
        return casts, shifts, padded, atomics, [function(a, a[0]) for a in arrays for function in functions]

    dtypes = ["int8", "int64", "float16", "bfloat16", "float32", "float64"]
    ek.op(everything).compile(*(ek.spec(8, dtype) for dtype in dtypes), target="sm_80")
    assert "error" not in logs[0]


def test_offsets_are_64_bits_only_where_needed(logs):
    small, large = (ek.op(lambda x: x + 1).compile(ek.spec(size), target="sm_80").source for size in (1 << 30, 1 << 32))
    assert "long long" not in small and "long long" in large


@pytest.mark.parametrize(("name", "dtype"), [("layer_norm_train", "float32"), ("matmul", "bfloat16")])
def test_the_source_compiles_on_its_own_with_nvcc(logs, tmp_path, name, dtype):
    (tmp_path / "op.cu").write_text(compile_workload(name, "sm_90", dtype).source)
    options = ["-arch=sm_90", "--fmad=false", "-Werror=all-warnings", "-cubin", "op.cu"]
    subprocess.run([tool("nvcc"), *options], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("name", "target"),
    [("sparse_product_train", "sm_80"), ("experts_train", "sm_90"), ("nearest", "sm_80"), ("causal", "sm_90")],
)
def test_irregular_and_lean_ops_at_full_size_do_not_spill(logs, name, target):
    case = (irregular_cases.suite() | lean_cases.suite())[name]
    arguments = case.make()
    wanted = tuple(at for at, each in enumerate(arguments) if each.requires_grad)
    function = ek.grad(lambda *a: (case.ours(*a) ** 2).sum(), wanted) if wanted else case.ours
    compiled = ek.op(lambda *a: function(*a), precision="high").compile(*(x.detach() for x in arguments), target=target)
    assert_clean(compiled, *logs)


def test_what_it_reports(logs):
    compiled = compile_workload("layer_norm_train", "sm_90")
    assert len({kernel.name for kernel in compiled.kernels}) == compiled.source.count("__global__")
    assert "for sm_90" in compiled.explain() and "fused, in registers" in compiled.explain()


def test_a_gpu_that_is_newer_than_nvrtc_gets_ptx():
    source = ek.op(lambda x: x + 1).compile(ek.spec(3), target="sm_80").source
    known, later, unknown = (Code(n, *cuda.assemble(source, GpuTarget(n))) for n in (80, 81, 250))
    assert known.for_gpu(86).startswith(b"\x7fELF") and later.cubin == known.cubin and not unknown.cubin
    assert b".target sm_80" in known.for_gpu(90) and b".entry kernel1" in unknown.for_gpu(250)


def test_the_assertion_assembles(tmp_path):
    ptx = ROOT / "einkern/runtime/cuda/assertion.ptx"
    subprocess.run([tool("ptxas"), "-arch=sm_90", "-Werror", ptx, "-o", tmp_path / "assertion.cubin"], check=True)
    assert b"__assertfail" in (tmp_path / "assertion.cubin").read_bytes()


def test_what_cannot_be_compiled():
    op = ek.op(lambda x: x + 1)
    with pytest.raises(ek.DeviceError, match=r"cannot compile for sm_35; choose one of .*sm_90"):
        op.compile(ek.spec(3), target="sm_35")
    with pytest.raises(ek.DeviceError, match="more than a GPU can launch"):
        op.compile(ek.spec(1 << 43), target="sm_80")


def test_the_cache_needs_neither_the_compiler_nor_nvrtc(tmp_path):
    code = """
        import sys
        {}
        try:
            ek.op(lambda x: x + 1).compile(ek.spec(3), target="sm_80")
            print(tuple(ek.cache_info()), "einkern.compiler.gpu" in sys.modules)
        except ek.DeviceError as problem:
            print(problem)
    """
    without = code.format("sys.modules['cuda.bindings'] = None")
    assert re.search("needs NVRTC.*`cuda` extra", run(without, EINKERN_CACHE_DIR=tmp_path))
    assert run(code.format(""), EINKERN_CACHE_DIR=tmp_path) == "(1, 0) True"
    assert run(without, EINKERN_CACHE_DIR=tmp_path) == "(0, 1) False"


def test_the_example():
    assert "__global__" in run(f"import runpy; runpy.run_path({str(ROOT / 'examples/cuda.py')!r}, run_name='__main__')")
