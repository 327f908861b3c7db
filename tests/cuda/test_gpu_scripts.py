"""The scripts for real hardware, as far as they run without it."""

import sys

import gpu as race
import gpu_cases
import gpu_sweep
import hardware
import pytest
import torch


@pytest.mark.parametrize(
    ("name", "candidates"), [("float32_512x768x3072", 3), ("tf32_conv3x3", 2), ("columns_8192x4096", 2)]
)
def test_the_other_schedules_give_the_same_results(gpu, name, candidates):
    rows = list(gpu_sweep.sweep(name, gpu_sweep.suite(small=True)[name], candidates, 1))
    assert len({row[3] for row in rows}) == len(rows) == candidates


def test_a_race_checks_its_result_first():
    case = gpu_cases.suite(small=True)["memory"]["add"]
    with pytest.raises(ValueError, match="differs from PyTorch"):
        race.race(case._replace(theirs=torch.sub), torch.device("cpu"), False, False)


def test_one_report_gathers_parts_that_pass_fail_and_overrun(monkeypatch, tmp_path):
    def python(code):
        return [[sys.executable, "-c", code]]

    parts = {
        "good": hardware.Part("Good", python("import os; print(os.environ['EINKERN_TEST_GPU'] * 5)")),
        "slow": hardware.Part("Slow", python("import time; print('so far'); time.sleep(60)")),
        "lacking": hardware.Part("Lacking", [["no-such-tool"]], is_table=False),
    }
    monkeypatch.setattr(hardware, "parts", lambda: parts)
    for names, status in [(["slow", "lacking", "--seconds=1"], 1), (["good"], 0)]:
        monkeypatch.setattr(sys, "argv", ["hardware.py", *names, f"--out={tmp_path}"])
        assert hardware.main() == status
    report = (tmp_path / "report.md").read_text()
    assert (
        report.index("passed\n\n11111") < report.index("stopped after 1 s\n\nso far") < report.index("not on PATH\n\n`")
    )
