"""Interruptions, full disks and rival runs: each ends in the right table or in none."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from astropy.io import fits
from astropy.table import QTable

import xstack
from tests.helpers import RESULT_FILES, assert_same_objects, pixels
from xstack import stages
from xstack.cube import store
from xstack.cube.ingest import signature
from xstack.errors import RunError
from xstack.settings import Reading
from xstack.workspace import Workspace

# Runs a command, and dies by SIGKILL just before its n-th change to any file.
KILLED_AT = """
import os, sys
from xstack.cli.main import main
left = [int(sys.argv[1])]
def hook(event, details):
    if event in ("os.rename", "os.remove", "os.rmdir") and "pycache" not in str(details[0]):
        left[0] -= 1
        if left[0] == 0:
            os.kill(os.getpid(), 9)
sys.addaudithook(hook)
code = main(sys.argv[2:])
print(-left[0])
sys.exit(code)
"""


@pytest.fixture
def search(plain, tmp_path):
    def run(motion=plain.motion, **options):
        return xstack.search(plain.frames, motion, differenced=True, **{"output": tmp_path, **options})

    return run


def before_refining(monkeypatch, action):
    refine = stages.refine

    def wrapped(*arguments):
        monkeypatch.setattr(stages, "refine", refine)
        action()
        return refine(*arguments)

    monkeypatch.setattr(stages, "refine", wrapped)


def power_cut():
    raise RuntimeError("power cut")


def test_an_interrupted_search_repeats_nothing_and_refuses_other_settings(search, tmp_path, monkeypatch, no_nulls):
    before_refining(monkeypatch, power_cut)
    with pytest.raises(RuntimeError):
        search(workers=1)
    assert not (tmp_path / "candidates.ecsv").exists()
    with pytest.raises(xstack.InputError, match=r"other settings \(rate\)"):
        search(pixels(2, 9))
    resumed = search(workers=40)
    assert resumed.meta["tasks_run"] == 1 and resumed.meta["tasks_reused"] >= 3
    assert_same_objects(resumed, search(output=None), 1e-9)
    with pytest.raises(xstack.InputError, match="--overwrite"):
        search()
    assert search(pixels(2, 9), overwrite=True).meta["settings"]["rate"] == [2, 9]
    assert sorted(path.name for path in tmp_path.iterdir()) == [*RESULT_FILES, "cube.zarr"]


@pytest.mark.parametrize("moments", [3, pytest.param(60, marks=pytest.mark.slow)])
def test_a_run_killed_at_any_moment_ends_in_the_same_table(plain, search, tmp_path, moments):
    def command(moment):
        options = ["--differenced", "--rate", "2:8", "--rate-unit", "pix/h", "-o", tmp_path / str(moment)]
        arguments = [sys.executable, "-c", KILLED_AT, str(moment), "search", plain.frames, *options]
        return subprocess.run(arguments, capture_output=True, text=True)

    changes, expected = int(command(0).stdout.split()[-1]), QTable.read(tmp_path / "0" / "candidates.ecsv")
    for moment in 1 + np.random.default_rng(0).permutation(changes)[:moments]:
        assert command(moment).returncode == -signal.SIGKILL
        try:
            search(output=tmp_path / str(moment))
        except xstack.InputError as error:  # It was killed while tidying up.
            assert "already holds a result" in str(error)
        for name in ("candidates.ecsv", "candidates.parquet"):
            assert_same_objects(QTable.read(tmp_path / str(moment) / name), expected, 1e-9)


@pytest.mark.parametrize("writes", [0, 1, 20, 45, 70, -5, -3, -2, -1])
def test_a_full_disk_leaves_no_result_and_loses_none(search, tmp_path, monkeypatch, writes):
    write_bytes, seen, room = Path.write_bytes, [], np.inf

    def scarce(path, content):
        seen.append(path)
        if len(seen) > room:
            write_bytes(path, bytes(content)[:10])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", scarce)
    expected = search()
    old, room = (tmp_path / "candidates.ecsv").read_bytes(), writes % len(seen)
    shutil.rmtree(tmp_path / "cube.zarr")
    seen.clear()
    with pytest.raises(OSError, match="No space left"):
        search(overwrite=True)
    assert (tmp_path / "candidates.ecsv").read_bytes() == old
    room = np.inf
    assert_same_objects(search(overwrite=True), expected, 1e-9)
    assert not list(tmp_path.rglob(".draft-*"))


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_second_run_into_one_folder_is_refused(search, monkeypatch, overwrite):
    def rival():
        with pytest.raises(xstack.InputError, match="Another run"):
            search(pixels(2, 9), overwrite=overwrite)

    before_refining(monkeypatch, rival)
    assert search()["accepted"].sum() == 1


def test_of_two_runs_on_different_machines_the_later_wins(search, tmp_path, monkeypatch):
    def rival():
        owner = json.loads((path := tmp_path / "unfinished" / "owner.json").read_text())
        owner["process"]["host"] = "elsewhere"
        path.write_text(json.dumps(owner))
        search(pixels(2, 9), overwrite=True)

    before_refining(monkeypatch, rival)
    with pytest.raises(RunError):
        search()
    assert QTable.read(tmp_path / "candidates.ecsv").meta["settings"]["rate"] == [2, 9]
    assert not (tmp_path / "unfinished").exists()


def test_purged_scratch_files_are_made_again(search, tmp_path, monkeypatch):
    scratch = tmp_path / "scratch"
    read = stages.read_cutouts

    def purge_and_read(*arguments):
        monkeypatch.setattr(stages, "read_cutouts", read)
        next(scratch.glob("*/likelihood/*/pixels/c/0/0/0")).unlink()
        return read(*arguments)

    monkeypatch.setattr(stages, "read_cutouts", purge_and_read)
    with pytest.raises(RunError, match=r"missing or damaged\. Run the same command again"):
        search(scratch=scratch)
    assert_same_objects(search(scratch=scratch), search(output=None), 1e-9)
    assert not any(scratch.iterdir())


def test_a_cube_replaced_during_a_search_gives_no_result(plain, tmp_path, monkeypatch):
    cube = xstack.ingest(plain.frames, tmp_path / "cube", differenced=True)
    others = sorted(plain.frames.iterdir())[1:]
    before_refining(monkeypatch, lambda: xstack.ingest(others, tmp_path / "cube", differenced=True, overwrite=True))
    with pytest.raises(RunError, match="replaced"):
        xstack.search(cube, plain.motion)


def test_a_cube_at_a_url_opens_only_when_its_copy_is_whole(plain, tmp_path, monkeypatch):
    url, write_whole = f"memory://{tmp_path.name}/cube.zarr", store.write_whole
    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        patch.setattr(
            store, "write_whole", lambda p, c: power_cut() if "unfinished" not in str(p) else write_whole(p, c)
        )
        xstack.ingest(plain.frames, url, differenced=True)
    with pytest.raises(xstack.InputError, match="unfinished"):
        xstack.open_cube(url)
    monkeypatch.setattr(Workspace, "save", lambda *_: pytest.fail("a task was repeated"))
    assert xstack.search(xstack.ingest(plain.frames, url, differenced=True), plain.motion, output=None)[
        "accepted"
    ].any()


def test_a_cube_copied_in_part_is_refused(plain, tmp_path):
    xstack.ingest(plain.frames, tmp_path / "cube", differenced=True)
    for name in store.PIXEL_ARRAYS:
        shutil.rmtree(tmp_path / "cube" / name / "c" / "3")
    with pytest.raises(RunError, match="Copy the cube whole"):
        xstack.search(tmp_path / "cube", plain.motion)


def test_a_file_that_is_gone_for_a_moment_is_not_set_aside(search, monkeypatch):
    def vanish(*_, **__):
        monkeypatch.undo()
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))

    monkeypatch.setattr(fits, "open", vanish)
    with pytest.raises(RunError, match="cannot be read"):
        search()
    assert search().meta["set_aside"] == {}


def test_a_changed_psf_file_changes_what_a_cube_is_made_from(plain, tmp_path):
    (table := tmp_path / "table.csv").write_text("file,psf\na.fits,psf.fits\n")
    signatures = []
    for content in ("narrow", "wide"):
        (tmp_path / "psf.fits").write_text(content)
        signatures.append(signature([], Reading(table=table)))
    assert signatures[0] != signatures[1]
