"""A graph from `torch.export` or `torch.jit.trace` runs the op that it was made with, or none."""

import gc
import textwrap
from pathlib import Path

import numpy as np
import processes
import pytest
import torch

import einkern as ek
from einkern.runtime import cache

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit:DeprecationWarning")

LAYERS = """
    import einkern as ek

    @ek.op
    def power(x, gain, *, degree):
        return gain * x**degree
"""
SAVE = """
    import torch, layers

    @ek.op
    def local(x):
        return x + 1

    class Net(torch.nn.Module):
        def __init__(self, function):
            super().__init__()
            self.function = function

        def forward(self, x):
            return self.function(x)

    x, rows = torch.ones(2, 2), {"x": {0: torch.export.Dim("rows")}}
    cube = Net(lambda x: layers.power(x, 0.5, degree=3))
    torch.export.save(torch.export.export(cube, (x,), dynamic_shapes=rows), "cube.pt2")
    torch.jit.trace(cube, x).save("cube.pt")
    torch.jit.trace(Net(local), x).save("local.pt")
"""
LOAD = """
    import torch

    def report(graph, rows=2):
        try:
            x = torch.full((rows, 2), 2.0, requires_grad=True)
            y = graph(x)
            print(y[-1, 0].item(), torch.autograd.grad(y.sum(), x)[0][-1, 0].item())
        except Exception as problem:
            print(str(problem).partition("which cannot be found: ")[2].splitlines()[0])

    ek.nn.relu(torch.ones(2, 2))
    report(torch.export.load("cube.pt2").module(), 5)
    report(torch.jit.load("cube.pt"))
    report(local_graph := torch.jit.load("local.pt"))

    @ek.op
    def local(x):
        return x + 1

    report(local_graph)
"""


def test_another_process_finds_the_op_by_name_unless_it_has_changed(tmp_path):
    (tmp_path / "layers.py").write_text(textwrap.dedent(LAYERS))
    processes.run(SAVE, tmp_path, PYTHONDONTWRITEBYTECODE=1)
    missing = "no op here is called local; make it before the graph runs"
    assert processes.run(LOAD, tmp_path, PYTHONDONTWRITEBYTECODE=1).splitlines() == [
        "4.0 6.0",
        "4.0 6.0",
        missing,
        "3.0 1.0",
    ]

    (tmp_path / "layers.py").write_text(textwrap.dedent(LAYERS).replace("gain *", "gain +"))
    assert ["has changed" in line for line in processes.run(LOAD, tmp_path).splitlines()] == [True, True, False, False]


class Net(torch.nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op = op

    def forward(self, x):
        return self.op(x)


def scaling(w):
    return ek.op(lambda x: x * w)


def reversal(gain):
    op = ek.op(lambda x: x + 0)
    op.defvjp(lambda cotangent, output, x: -gain * cotangent)
    return op


def orphan(op):
    """A graph that must look for its op, as a loaded one does."""
    graph = torch.jit.trace(lambda x: op(x), torch.ones(1), check_trace=False)
    op.retrace()
    return graph


def test_captured_arrays_and_rules_tell_ops_of_one_name_apart():
    others = [scaling(np.float32([n])) for n in (1, 3)] + [reversal(n) for n in (4, 6)]
    graphs = [orphan(op) for op in (scaling(np.float32([2])), reversal(5))]
    x = torch.ones(1, requires_grad=True)
    assert [torch.autograd.grad(graph(x), x)[0].item() for graph in graphs] == [2, -5]
    assert len(others) == 4


def test_a_graph_outlives_the_module_that_it_came_from():
    exported = torch.export.export(Net(ek.op(lambda x: x * 3)), (torch.ones(1),)).module()
    traced = torch.jit.trace(Net(ek.op(lambda x: x * 4)), torch.ones(1))
    gc.collect()
    assert [graph(torch.ones(1)).item() for graph in (exported, traced)] == [3, 4]


def test_a_graph_does_not_follow_a_retrace_to_other_weights():
    w = np.ones(1, np.float32)
    op = scaling(w)
    graph = torch.export.export(Net(op), (torch.ones(1),)).module()
    op.retrace()
    assert graph(torch.ones(1)).item() == 1
    w[:] = 7
    op.retrace()
    with pytest.raises(ek.EinkernError, match="an array that it captures, has changed"):
        graph(torch.ones(1))


def test_another_release_runs_the_op_of_that_name_with_a_warning(monkeypatch):
    doubling = [lambda x: x + x]

    @ek.op
    def double(x):
        return doubling[0](x)

    graph = torch.export.export(Net(double), (torch.ones(1),)).module()
    doubling[0] = lambda x: 2 * x
    double.retrace()
    monkeypatch.setattr(cache, "release", lambda: "99.0")
    with pytest.warns(RuntimeWarning, match="traces differ between releases"):
        assert graph(torch.ones(1)).item() == 2


@pytest.mark.filterwarnings("ignore:another release")
@pytest.mark.parametrize("stored", sorted(Path(__file__).with_name("stored").iterdir()), ids=lambda path: path.stem)
def test_the_handle_in_a_graph_from_any_release_runs(stored):
    (y,) = torch.ops.einkern.run(stored.read_text(), [torch.zeros(4, 2)])
    assert y.tolist() == [[0.25, 0.25]] * 4


def test_a_handle_from_the_first_release_is_refused():
    with pytest.raises(ek.EinkernError, match="make the graph again"):
        torch.ops.einkern.run("softmax#0 -> [float32[2,2]]", [torch.zeros(2, 2)])


def test_a_traced_graph_refuses_other_shapes():
    graph = torch.jit.trace(Net(ek.op(lambda x: x.sum())), torch.ones(2))
    with pytest.raises(RuntimeError, match=r"takes \[float32\[2\]\], and not \[float32\[3\]\]"):
        graph(torch.ones(3))


def test_forward_mode_is_refused_not_dropped():
    graph = torch.export.export(Net(ek.op(lambda x: x * x)), (torch.ones(1),)).module()
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        graph(torch.autograd.forward_ad.make_dual(torch.ones(1), torch.ones(1)))
