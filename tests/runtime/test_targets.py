from dataclasses import replace

import pytest

from einkern.errors import DeviceError
from einkern.runtime import native, targets
from einkern.runtime.targets import host_target, missing_features, target_named


@pytest.mark.parametrize(
    ("name", "vector_bytes", "registers", "has_fma"),
    [("x86-64-v2", 16, 16, False), ("x86-64-v3", 32, 16, True), ("x86-64-v4", 64, 32, True), ("aarch64", 16, 32, True)],
)
def test_named_targets(name, vector_bytes, registers, has_fma):
    target = target_named(name)
    assert (target.vector_bytes, target.registers, target.has_fma) == (vector_bytes, registers, has_fma)


@pytest.mark.parametrize("name", ["x86-64-v2", "aarch64"])
def test_the_runtime_builds_for_each_architecture(name):
    assert b"replace_pool" in native.object_code(target_named(name))


def test_the_host_can_run_its_own_target():
    assert target_named("cpu") == host_target()
    assert missing_features(host_target()) == []


@pytest.mark.parametrize(
    ("name", "message"), [("sm_x", "unknown target 'sm_x'.*sm_90"), ("avx2", "unknown target 'avx2'.*x86-64-v3")]
)
def test_targets_that_do_not_exist(name, message):
    with pytest.raises(DeviceError, match=message):
        target_named(name)


def test_the_variable_lowers_the_target_and_never_raises_it(monkeypatch):
    haswell = replace(target_named("x86-64-v3"), name="cpu", cpu="haswell")
    monkeypatch.setattr(targets, "_real_cpu", lambda: haswell)
    monkeypatch.setenv("EINKERN_TARGET", "x86-64-v2")
    assert host_target() == target_named("x86-64-v2")
    for name, lacking in [("x86-64-v4", "avx512f"), ("aarch64", "aarch64 instruction set")]:
        monkeypatch.setenv("EINKERN_TARGET", name)
        with pytest.raises(DeviceError, match=lacking):
            host_target()
