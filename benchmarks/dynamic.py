"""What a dynamic batch axis costs against a static one, on every workload. Run it on an idle machine."""

import statistics
import sys

import numpy as np
import timing
from workloads import Workload, suite

import einkern as ek

LIMIT = 1.15


def cost(work: Workload) -> float:
    """The time with axis 0 of the first input dynamic, over the time without."""

    def run(seed: np.ndarray | None, x: np.ndarray, *rest: np.ndarray) -> list[np.ndarray]:
        if seed is None:
            return [work.ours(x, *rest)]
        out, pullback = ek.vjp(work.ours, x, *rest)
        return [out, *pullback(seed)]

    static, dynamic, arguments = ek.op(run), ek.op(run, dynamic={"x": (0,)}), (work.seed(), *work.inputs())
    for got, want in zip(dynamic(*arguments), static(*arguments), strict=True):
        if not np.linalg.norm(got - want) < 1e-4 * np.linalg.norm(want):
            raise SystemExit(f"{work.name}: the two disagree")
    rounds = timing.take_turns({"static": lambda: static(*arguments), "dynamic": lambda: dynamic(*arguments)})
    return timing.median_ratio(rounds["dynamic"], rounds["static"])


def main() -> None:
    timing.restart_with_warm_heap()
    costs = []
    for work in suite():
        if work.name in sys.argv[1:] or len(sys.argv) == 1:
            costs.append(cost(work))
            print(f"{work.name:24} {costs[-1]:5.2f}x{'' if costs[-1] <= LIMIT else f'  (limit {LIMIT}: MISSED)'}")
    print(f"{'geometric mean':24} {statistics.geometric_mean(costs):5.2f}x")


if __name__ == "__main__":
    main()
