"""The stand-in notices faults that are planted in generated code."""

import re

import pytest
from gpu_checks import check, normal

import einkern as ek
from einkern.codegen import cuda

ELEMENTWISE = lambda x: x + 1, normal(1000)
SOFTMAX = lambda x: ek.nn.softmax(x, 1), normal(2, 1000)
MATMUL = lambda a: a @ a.T, normal(32, 64)
HALF_MATMUL = lambda a: a @ a.T, normal(64, 64, dtype="float16")


@pytest.mark.parametrize(
    ("case", "pattern", "replacement", "fault"),
    [
        (SOFTMAX, r"__syncthreads\(\);", "", "unwritten memory|data race"),
        (MATMUL, r"__syncthreads\(\);", "", "unwritten memory|data race"),
        (HALF_MATMUL, r"__syncwarp\(\);", "", "unwritten memory|data race"),
        (MATMUL, r"% 2u", "% 1u", "data race"),
        (ELEMENTWISE, r"threadIdx.x;", "threadIdx.x; if (thread < 40) __syncthreads();", "only some threads"),
        (ELEMENTWISE, r"< 250", "<= 250", "access out of bounds"),
        (ELEMENTWISE, r"< 250", "< 249", "copy of unwritten memory"),
        (ELEMENTWISE, r"&in0\[", "&in0[1 + ", "misaligned"),
        (ELEMENTWISE, r"lane_ < 4", "lane_ < 5", "array index out of bounds"),
        (SOFTMAX, r"\(\*\)\[4\]", "(*)[3]", "array index out of bounds"),
        (SOFTMAX, r"&out0\[row_ \* 1000", "&out0[0", "data race"),
        (ELEMENTWISE, r"= thread;", "= thread + 2147483600;", "signed overflow"),
        (ELEMENTWISE, r"float\* out0", "float* out0, int more", "parameters of the wrong size"),
    ],
)
def test_a_planted_fault_is_found(gpu, standin, monkeypatch, tmp_path, case, pattern, replacement, fault):
    check(*case)

    def assemble(source, target):
        planted, count = re.subn(pattern, replacement, source)
        assert count
        return standin.assemble(planted)

    monkeypatch.setenv("EINKERN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cuda, "assemble", assemble)
    with pytest.raises(ek.DeviceError, match=fault):
        check(*case)
