"""What is raced on a GPU, by group: the CPU's suites, and memory-bound ops and products at sizes that fill a GPU."""

import irregular_cases
import lean_cases
import torch
import torch.nn.functional as F
import workloads
from irregular_cases import Case, normal

import einkern as ek


def suite(small: bool = False) -> dict[str, dict[str, Case]]:
    side, rows, width = (24, 12, 40) if small else (8192, 32768, 4096)

    def from_workload(work: workloads.Workload) -> Case:
        def make() -> list[torch.Tensor]:
            return [torch.from_numpy(x).requires_grad_(work.backward) for x in work.inputs()]

        return Case(work.ours, work.theirs, make)

    def product(m: int, k: int, n: int, dtype: torch.dtype, precision: str | None = None) -> Case:
        tolerance = 1e-5 if dtype is torch.float32 and not precision else 1e-2
        return Case(
            lambda x, w: x @ w.T, F.linear, lambda: [normal(size, k).to(dtype) for size in (m, n)], precision, tolerance
        )

    def streaming(ours, theirs, count: int = 1, dtype: torch.dtype = torch.float32) -> Case:
        return Case(ours, theirs, lambda: [normal(rows, width).to(dtype) for _ in range(count)], tolerance=1e-2)

    groups: dict[str, dict[str, Case]] = {}
    for work in workloads.suite(small):
        groups.setdefault(work.group, {})[work.name] = from_workload(work)
    return groups | {
        "memory": {
            "add": streaming(lambda x, y: x + y, torch.add, 2),
            "gelu_float16": streaming(ek.nn.gelu, F.gelu, dtype=torch.float16),
            "long_softmax": streaming(lambda x: ek.nn.softmax(x, 1), lambda x: x.softmax(1)),
            "row_sums": streaming(lambda x: x.sum(axis=1), lambda x: x.sum(1)),
            "column_sums": streaming(lambda x: x.sum(axis=0), lambda x: x.sum(0)),
            "total": streaming(ek.sum, torch.sum),
            "add_transposed": streaming(
                lambda x, y: x + y.reshape(width, rows).T, lambda x, y: x + y.view(width, rows).T, 2
            ),
        },
        "products": {
            "float16": product(side, side, side, torch.float16),
            "float16_small": product(side // 8, side // 8, side // 8, torch.float16),
            "float16_few_rows": product(16, side, side, torch.float16),
            "bfloat16": product(side // 2, side // 2, side // 2, torch.bfloat16),
            "tf32": product(side // 2, side // 2, side // 2, torch.float32, "high"),
            "float32": product(side // 2, side // 2, side // 2, torch.float32),
        },
        "irregular": irregular_cases.suite(small),
        "lean": lean_cases.suite(small),
    }
