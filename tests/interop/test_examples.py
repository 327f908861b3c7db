import re

import numba_interop
import pytest
import torch
import torch_layer


def test_the_custom_layer_learns_digits_as_its_plain_twin_does(capsys):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on a busy machine, OpenMP's barriers make small steps a hundred times slower
    try:
        torch_layer.main()
    finally:
        torch.set_num_threads(threads)
    ours, theirs = re.findall(r"first loss (\S+), held-out accuracy (\S+)%", capsys.readouterr().out)
    assert float(ours[0]) == pytest.approx(float(theirs[0]), abs=2e-5)
    assert min(float(ours[1]), float(theirs[1])) > 97


def test_the_orbits_are_recovered(capsys):
    numba_interop.main()
    assert float(re.search(r"off by at most (\S+)", capsys.readouterr().out)[1]) < 1e-9
