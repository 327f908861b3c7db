"""Eviction, `einkern cache`, and a cache under stress."""

import errno
import json
import os
import time
from pathlib import Path

import numpy as np
import processes
import pytest

import einkern as ek
from einkern.runtime import cache, eviction


def key(number):
    return f"{number:064x}"


def fill(count):
    """Entries of a little over 1000 bytes. Number n was last used `count - n` days ago."""
    for number in range(count):
        cache.write(key(number), bytes(1000), f"cpu op{number}")
        then = time.time() - (count - number) * 86400
        os.utime(cache.path_in(cache.folder(), key(number)), (then, then))


def kept():
    return sorted(int(file.path.stem, 16) for file in eviction.files_in(cache.folder()))


def test_the_least_recently_used_entries_make_room(project, monkeypatch):
    monkeypatch.setenv("EINKERN_CACHE_SIZE", "4.5K")
    fill(4)
    assert cache.read(key(0))
    for number in (8, 9):
        cache.write(key(number), bytes(1000))
    assert kept() == [0, 3, 8, 9]


def test_sizes(monkeypatch):
    assert list(map(eviction.parse_size, ["0", "12b", "2k", "1.5 MB", "1GiB"])) == [0, 12, 2048, 3 << 19, 1 << 30]
    monkeypatch.setenv("EINKERN_CACHE_SIZE", "lots")
    with pytest.raises(ek.EinkernError, match="EINKERN_CACHE_SIZE: 'lots' is not a size"):
        eviction.limit()


def test_ls_and_verify(project):
    assert json.loads(project.command("cache", "ls", "--json").output) == []
    ek.op(lambda x: x * 3).compile(np.ones(2))
    (entry,) = json.loads(project.command("cache", "ls", "--json").output)
    assert (entry["op"], entry["target"], entry["whole"]) == ("<lambda>(x=float64[2])", "cpu", True)
    assert "<lambda>(x=float64[2])" in project.command("cache", "ls").output
    assert project.command("cache", "verify").exit_code == 0
    cache.path_in(project.cache, entry["key"]).write_bytes(b"einkern")
    verdict = project.command("cache", "verify", "--json")
    assert verdict.exit_code == 1 and entry["key"] in json.loads(verdict.output)["problems"][0]


def test_prune_and_clear_delete_only_what_einkern_wrote(project):
    fill(6)
    others = [project.cache / name for name in ("notes.txt", "mine.einkern", "download.partial", f"{key(7)}.einkern")]
    for path in others[:-1]:
        path.write_text("mine")
    others[-1].symlink_to(others[0])
    cache.path_in(project.cache, key(5)).write_bytes(b"")
    abandoned, growing = (project.cache / f"{key(9)}.{digit * 16}.partial" for digit in "01")
    for path in (abandoned, growing):
        path.touch()
    os.utime(abandoned, (0, 0))

    assert json.loads(project.command("cache", "prune", "--json").output)["deleted"] == 2
    assert not abandoned.exists()
    growing.unlink()
    project.command("cache", "prune", "--older-than", 5.5)
    assert kept() == [1, 2, 3, 4]
    project.command("cache", "prune", "--max-size", "2.5k")
    assert kept() == [3, 4]
    project.command("cache", "clear")
    assert sorted(project.cache.iterdir()) == sorted(others)


def test_sixteen_processes_race_while_evicting_and_being_killed(project):
    code = """
    import os, pathlib, signal
    import einkern.compiler.pipeline, einkern.codegen.cpu

    def die_mid_write(path, data, write=pathlib.Path.write_bytes):
        write(path, data[: len(data) // 2])
        os.kill(os.getpid(), signal.SIGKILL)

    def work(number):
        if number >= 16:
            os.environ["EINKERN_CACHE_SIZE"], pathlib.Path.write_bytes = "1G", die_mid_write
        gains = [2, 3, 4, 5] * 2 if number < 16 else [number]
        return all((ek.op(lambda x: x * gain)(np.ones(9)) == gain).all() for gain in gains)

    children = [os.fork() or os._exit(0 if work(number) else 1) for number in range(19)]
    print([os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children])
    """
    assert processes.run(code, EINKERN_CACHE_SIZE="5K") == str([0] * 16 + [-9] * 3)
    assert project.command("cache", "verify").exit_code == 0


def test_a_full_disk_fails_a_build_but_not_a_call(project, monkeypatch):
    manifest = '[[op]]\nname = "flow:scale"\nargs = ["f32[2]"]\n'
    project.build(manifest)
    before = project.files()

    def write_half(path, data, write=Path.write_bytes):
        write(path, data[: len(data) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_half)
    assert (ek.op(lambda x: x * 3)(np.ones(2)) == 3).all() and not project.files(project.cache)
    with pytest.raises(ek.EinkernError, match=r"cannot write to .*: No space left"):
        project.build(manifest.replace("[2]", "[3]"))
    assert project.files() == before
