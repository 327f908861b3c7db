"""A release of PyTorch or Numba that einkern cannot work with is refused in one line."""

import subprocess
import sys

import processes
import pytest

CALL = """
    {}
    try:
        {}
    except ek.EinkernError as problem:
        print(problem)
"""
ON_A_TENSOR = "ek.op(lambda x: x)(torch.ones(1))"


@pytest.mark.parametrize(
    ("change", "call", "words"),
    [
        ("import torch; torch.__version__ = '2.10.1'", ON_A_TENSOR, "torch 2.10.1; install 2.11 or newer"),
        ("import torch; del torch._C._len_torch_dispatch_stack", ON_A_TENSOR, "_len_torch_dispatch_stack"),
        (
            "import numba.np.arrayobj; del numba.np.arrayobj._empty_nd_impl",
            "ek.op(lambda x: x)._numba_type_",
            "_empty_nd_impl",
        ),
    ],
)
def test_the_refusal_names_the_cause(change, call, words):
    (line,) = processes.run(CALL.format(change, call)).splitlines()
    assert line.startswith("einkern does not work with") and words in line


def test_einkern_may_be_imported_half_way_through_pytorch(tmp_path):
    (tmp_path / "cuda.py").write_text("import einkern")  # PyTorch looks for a package of this name
    code = "import torch, einkern as ek; print(ek.op(lambda x: x + 1)(torch.ones(1)).item(), torch.ops.einkern.run)"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.stdout == "2.0 einkern.run\n", done.stderr
