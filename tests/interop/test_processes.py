"""Ops in other processes: pickles, workers and ranks."""

import copy
import os
import pickle
import re
import subprocess
import sys
import textwrap
import threading

import cloudpickle
import numpy as np
import processes
import pytest
import torch
from processes import ROOT

import einkern as ek


@ek.op
def square(x):
    return ek.tanh(x @ x)


@ek.scalar
def halve(x):
    return x / 2


class Layer(torch.nn.Module):
    @ek.op
    def shift(x):
        return x + 1

    def __init__(self):
        super().__init__()
        self.op = square


@pytest.mark.parametrize("op", [square, halve, Layer.shift, ek.nn.conv2d, ek.nn.relu], ids=repr)
def test_an_op_that_can_be_imported_pickles_by_name(op):
    assert pickle.loads(pickle.dumps(op)) is op
    assert pickle.loads(cloudpickle.dumps(op)) is op


def test_a_module_that_holds_an_op_copies_and_pickles():
    assert copy.deepcopy(Layer()).op is pickle.loads(pickle.dumps(Layer())).op is square


def test_cloudpickle_takes_an_op_from_a_notebook_by_value(tmp_path):
    notebook = """
        import cloudpickle
        GAIN = np.float32(3)

        @ek.op(static=("depth",))
        def repeat(x, depth, *, shift=1):
            return repeat(x * GAIN + shift, depth - 1) if depth else x

        @ek.op
        def straight_through(x):
            return ek.round(x)

        straight_through.defvjp(lambda cotangent, output, x: cotangent)
        clamp = ek.scalar(lambda x: max(x, 0), derivative=lambda x: 7.0)
        slope = ek.grad(ek.op(lambda x: ek.sum(clamp(straight_through(x)))))
        repeat(np.ones(1), 2)
        open("ops.pickle", "wb").write(cloudpickle.dumps((repeat, straight_through, slope)))
    """
    processes.run(notebook, cwd=tmp_path)
    repeat, straight_through, slope = pickle.loads((tmp_path / "ops.pickle").read_bytes())
    assert repeat(np.ones(1), 2).tolist() == [13]
    assert (repeat.__qualname__, straight_through(np.array([1.2])).tolist()) == ("repeat", [1])
    assert slope(np.ones(1)).tolist() == [7]


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_worker_runs_the_op_that_it_is_sent_whatever_has_that_name(tmp_path, method):
    nets = """
        import einkern as ek, numpy as np

        def make(w):
            @ek.op
            def net(x):
                return x * w
            return net

        net, other = make(np.ones(1)), ek.op(lambda x: x)
    """
    script = f"""
        import multiprocessing, numpy as np, einkern as ek, nets
        if __name__ == "__main__":
            with multiprocessing.get_context("{method}").Pool(1) as pool:
                nets.net, nets.other = nets.make(np.full(1, 2.0)), ek.op(lambda x: 3 * x)
                print([pool.apply(op, (np.ones(1),)).item() for op in (nets.net, nets.other)])
    """
    for name, text in (("nets.py", nets), ("job.py", script)):
        (tmp_path / name).write_text(textwrap.dedent(text))
    assert output_of(tmp_path / "job.py").strip() == "[2.0, 3.0]"


def test_an_op_that_cannot_go_by_value_says_why():
    lock = threading.Lock()
    with pytest.raises(pickle.PicklingError, match=r"not a `def` at the top of a module.*lock"):
        pickle.dumps(ek.op(lambda x: x * lock.locked()))


def test_data_loader_workers_under_fork_and_spawn(tmp_path):
    script = """
        import torch
        import einkern as ek

        @ek.op
        def square(x):
            return ek.tanh(x @ x)

        class Squares(torch.utils.data.Dataset):
            def __init__(self, op, xs):
                self.op, self.xs = op, xs

            def __len__(self):
                return len(self.xs)

            def __getitem__(self, at):
                return self.op(self.xs[at])

        if __name__ == "__main__":
            xs = torch.randn(3, 256, 256)
            wanted = torch.stack([square(x) for x in xs])
            for method in ("fork", "spawn"):
                loader = torch.utils.data.DataLoader(Squares(square, xs), num_workers=1, multiprocessing_context=method)
                print(torch.equal(torch.cat(list(loader)), wanted))
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(script))
    assert output_of(tmp_path / "train.py").split() == ["True", "True"]


def test_two_ranks_that_share_a_cold_cache_end_as_one_process_does(tmp_path):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    printed = output_of(*launcher, ROOT / "examples" / "ddp.py", EINKERN_CACHE_DIR=tmp_path, GLOO_SOCKET_IFNAME="lo")
    gaps = dict(re.findall(r"rank (\d) of 2: .* moved by up to 0\.[1-9].* within (\S+) of", printed))
    assert sorted(gaps) == ["0", "1"]
    assert all(float(gap) < 1e-12 for gap in gaps.values())
    assert {path.suffix for path in tmp_path.iterdir()} == {".einkern"}


def test_two_ranks_share_one_built_folder(tmp_path):
    entry = '[[op]]\nname = "torch_layer:distance"\nargs = ["float64[{},4,8,8]", "float64[8,4,3,3]"]\nbackward = true\n'
    (tmp_path / "kernels.toml").write_text(f"paths = ['{ROOT / 'examples'}']\n{entry.format(24)}{entry.format(48)}")
    output_of("-m", "einkern", "build", tmp_path / "kernels.toml", "--out", tmp_path / "kernels", "--target", "cpu")
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    built = {"EINKERN_PREBUILT": tmp_path / "kernels", "EINKERN_JIT": 0, "EINKERN_CACHE_DIR": tmp_path / "empty"}
    printed = output_of(*launcher, ROOT / "examples" / "ddp.py", GLOO_SOCKET_IFNAME="lo", **built)
    assert sorted(re.findall(r"rank (\d) of 2", printed)) == ["0", "1"]


def output_of(*arguments, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout
