import errno
import stat
from dataclasses import replace
from pathlib import Path

import pytest

from einkern.runtime import cache
from einkern.runtime.image import Image
from einkern.runtime.targets import host_target, target_named


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("EINKERN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_an_image_comes_back_from_a_private_folder(folder):
    image = Image(b"\n\x00code\n", 1 << 40, 64, 128, ((2, 0, True), (2, 1, False)), parallel=True)
    assert cache.read("key") is None
    assert cache.write("key", image.to_bytes()) is None
    assert Image.from_bytes(cache.read("key")) == image
    assert len(list(folder.iterdir())) == 1
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_any_truncation_or_flipped_bit_is_a_miss(folder):
    cache.write("key", b"payload")
    (path,) = folder.iterdir()
    whole = path.read_bytes()
    for position in range(len(whole)):
        for damaged in (whole[:position], whole[:position] + bytes([whole[position] ^ 4]) + whole[position + 1 :]):
            path.write_bytes(damaged)
            assert cache.read("key") is None


def test_an_entry_under_another_name_is_a_miss(folder):
    cache.write("one", b"payload")
    (path,) = folder.iterdir()
    path.rename(path.with_stem("two"))
    assert cache.read("two") is None


def test_a_full_disk_leaves_nothing_behind(folder, monkeypatch):
    def write_half(path, data, write=Path.write_bytes):
        write(path, data[: len(data) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_half)
    assert cache.write("key", b"payload").errno == errno.ENOSPC
    assert list(folder.iterdir()) == []


def test_the_key_tells_programs_and_machines_apart():
    host = host_target()
    machines = [host, replace(host, features=""), target_named("x86-64-v3"), target_named("x86-64-v4")]
    assert len({cache.key_for(content, target) for content in (b"a", b"b") for target in machines}) == 8
