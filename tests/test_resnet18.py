"""The ResNet-18 example with its real weights, which are downloaded once."""

import sys

import numpy as np
import pytest
import resnet18
import resnet18_torch


def test_logits_agree_with_pytorch():
    weights, image = resnet18.load_weights(), resnet18.load_image()
    logits = resnet18.resnet18(weights)(image)
    np.testing.assert_allclose(logits, resnet18_torch.resnet18(weights)(image), rtol=0, atol=1e-3)


def test_it_sees_a_cat(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["resnet18.py"])
    resnet18.main()
    top_five = capsys.readouterr().out.splitlines()[-5:]
    assert all("cat" in line for line in top_five[:3])


def test_a_file_that_is_no_image_gets_one_line(monkeypatch, capsys, tmp_path):
    (tmp_path / "notes.png").write_text("not a picture")
    monkeypatch.setattr(sys, "argv", ["resnet18.py", str(tmp_path / "notes.png")])
    with pytest.raises(SystemExit):
        resnet18.main()
    assert "notes.png" in capsys.readouterr().err
