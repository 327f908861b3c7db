"""The workloads, the gallery, the case table of `ek.nn` and random programs give what the interpreter gives."""

import ml_dtypes
import numpy as np
import pytest
from custom_ops import GALLERY
from fuzz import irregular_checks
from fuzz.checks import check_on_gpu
from fuzz.irregular import irregular_program
from fuzz.machines import small_gpu
from fuzz.pairs import pair_program
from fuzz.writer import random_program
from gpu_checks import check, with_gradients
from workloads import suite

from einkern.testing.cases import CASES, SAMPLES

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize("workload", suite(small=True), ids=lambda workload: workload.name)
def test_workloads(workload):
    check(*with_gradients(workload.ours, *workload.inputs()))


@pytest.mark.parametrize("op", GALLERY, ids=lambda op: op.__name__)
def test_gallery(op):
    check(*with_gradients(op, *GALLERY[op]))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_nn(case):
    check(*with_gradients(case.forward, *case.floats()))


@pytest.mark.parametrize(("number", "case"), list(enumerate(SAMPLES)), ids=str)
def test_nn_in_narrower_types(number, case):
    dtype = (np.float32, np.float16, ml_dtypes.bfloat16)[number % 3]
    check(*with_gradients(case.forward, *(array.astype(dtype) for array in case.floats())))


@pytest.mark.parametrize("seed", range(40))
def test_random_programs(seed):
    check_on_gpu(random_program(seed))


@pytest.mark.parametrize(
    ("write", "compare", "seed"),
    [(pair_program, check_on_gpu, seed) for seed in (0, 4, 13, 56)]
    + [(irregular_program, irregular_checks.check_on_gpu, seed) for seed in (0, 4, 13, 56, 1266)],
)
def test_random_programs_scheduled_as_large_ones(monkeypatch, tmp_path, write, compare, seed):
    monkeypatch.setenv("EINKERN_CACHE_DIR", str(tmp_path))
    small_gpu(monkeypatch)
    compare(write(seed, seed % 5 == 4))
