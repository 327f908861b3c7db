"""`stored/` has the manifest and the index of a folder from each release, without their machine code."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import einkern as ek
from einkern.runtime.targets import host_target


def ones(*shape):
    return np.ones(shape, "float32")


@pytest.mark.skipif(not host_target().is_x86, reason="the folders were built for x86-64")
@pytest.mark.parametrize("stored", sorted(Path(__file__).with_name("stored").iterdir()), ids=lambda path: path.name)
def test_a_folder_from_any_release_is_renewed(project, stored):
    shutil.copytree(stored, project.kernels)
    with pytest.raises(ek.NotBuiltError, match="renew it with `einkern build"):
        project.deploy().product(np.ones(2), np.ones(2))
    built = json.loads(project.command("build", "kernels", "--json").stdout)
    assert {each["target"] for each in built} == {"x86-64-v2"}  # the index's, and not the manifest's

    flow = project.deploy()
    tree = {"x": ones(3, 2).T, "ys": [ones(4, 3)[::2], None]}
    total = flow.everything(tree, None, 0.5, late=np.float32(5), shape=(2, 1), mode=flow.Mode.DOWN, then=ek.nn.relu)
    assert total.tolist() == [[2], [2]]
    assert flow.everything({"x": ones(2), "ys": [True]}, 0, 3).tolist() == [6]
    weights = torch.ones(2, dtype=torch.float64, requires_grad=True)
    flow.product(torch.full_like(weights, 3), weights).backward()
    assert weights.grad.tolist() == [3, 3]
    assert flow.residual(0 * ones(3, 1), ones(3, 2), ones(1, 2))[1].tolist() == [2, 2, 2]
