import shutil
import uuid
from dataclasses import replace

import astropy.units as u
import numpy as np
import pytest
from astropy.table import QTable
from distributed import Client

import xstack
from tests.helpers import accepted, assert_same_objects, mover, name_of, pixels, write
from xstack import jobs
from xstack.cli.main import main
from xstack.cube.chunks import AnyArray
from xstack.paths import locate
from xstack.recipes import field, patches
from xstack.synthetic import Night
from xstack.workspace import workspace

NIGHT = Night(shape=(80, 96), exposures=10, centre=(0.001, 60.0), seed=5)
SHARED = 'differenced = true\nworkers = 1\n[search]\nrate = "1:4"\n'
BOTH = '[[field]]\neach = "data/*"\n'


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    """Two fields that overlap across RA = 0, on mirrored grids, at different epochs. One mover is in both."""
    folder, other = tmp_path_factory.mktemp("fields"), replace(NIGHT, centre=(359.99, 60.0), mirrored=True, seed=6)
    other = replace(other, span_h=6.0)  # Its middle is an hour later.
    ends = NIGHT.wcs(0).wcs_pix2world([[74, 38], [78, 35]], 0)
    here, later = other.wcs(0).wcs_world2pix(ends, 0)
    write(NIGHT, folder / "a", [mover(NIGHT, 70, 41, 4, -3, 30), mover(NIGHT, 20, 30, -3, 3, 25)])
    write(other, folder / "b", [mover(other, *here, *(later - here), 20), mover(other, 20, 60, 2, 4, 15)])
    return folder


@pytest.fixture
def recipe(frames, tmp_path):
    shutil.copytree(frames, tmp_path / "data")

    def written(text=SHARED + BOTH, output="out", name="r.toml"):
        (tmp_path / name).write_text(f'output = "{output}"\n{text}')
        return tmp_path / name

    return written


def states(table):
    return " ".join(status["state"] for status in table.meta["fields"].values())


def assert_the_three_movers(table):
    found = accepted(table)
    assert (list(found["field"]), list(np.ma.filled(found["also_in"], ""))) == (["a", "a", "b"], ["b", "", ""])
    np.testing.assert_allclose([found["x"], found["y"]], [[70, 20, 20], [41, 30, 60]], atol=0.7)


def test_the_command_merges_fields_and_reports_a_bad_one(recipe, tmp_path, capsys):
    (tmp_path / "data/aa").mkdir()
    assert main(["run", str(recipe())]) == 2
    assert "incomplete: aa failed" in capsys.readouterr().err
    for name in ("candidates.ecsv", "candidates.parquet"):
        assert_the_three_movers(table := QTable.read(tmp_path / "out" / name))
        assert not table.meta["complete"] and "no FITS files" in table.meta["failed"]["aa"]
    status = QTable.read(tmp_path / "out/status.ecsv")
    rows = [tuple(row) for row in status["field", "state", "accepted", "duplicates"]]
    assert rows == [("a", "done", 2, 0), ("aa", "failed", 0, 0), ("b", "done", 2, 1)]
    (tmp_path / "data/aa").rmdir()
    assert main(["run", str(recipe()), "--workers", "2"]) == 0


def test_a_second_run_does_only_what_changed(recipe, tmp_path, monkeypatch):
    ingested, ingest = [], jobs.ingest_files
    monkeypatch.setattr(jobs, "ingest_files", lambda *a, **k: ingested.append(a[1].parent.name) or ingest(*a, **k))
    first, again = xstack.run(recipe()), xstack.run(recipe(), memory="300MB", device="cpu")
    assert (states(first), states(again), again.meta["tasks_run"]) == ("done done", "reused reused", 0)
    assert all(np.array_equal(first[name], again[name]) for name in first.colnames)
    a, b = (f'[[field]]\nname = "{name}"\ninputs = "data/{name}"\n' for name in "ab")
    assert states(xstack.run(recipe(SHARED + a + "threshold = 9\n" + b))) == "done reused"
    assert ingested == ["a", "b"]
    (tmp_path / "data/b" / name_of(9)).unlink()
    assert states(xstack.run(recipe(SHARED + a + "threshold = 9\nfwhm = 3.4\n" + b))) == "done done"
    assert ingested == ["a", "b", "a", "b"]
    alone = xstack.run(recipe(SHARED + b))
    assert (states(alone), set(alone["field"]), set(alone["also_in"])) == ("reused", {"b"}, {""})
    assert (tmp_path / "out/fields/a/candidates.ecsv").exists()


def test_any_exception_costs_one_field_and_its_work_is_resumed(recipe, monkeypatch):
    with monkeypatch.context() as patch:
        faults, coverage = iter([0, 1]), field.coverage
        patch.setattr(field, "coverage", lambda *arguments: 1 / next(faults) and coverage(*arguments))
        table = xstack.run(recipe())
    assert states(table) == "failed done" and "ZeroDivisionError" in table.meta["failed"]["a"]
    assert_the_three_movers(table := xstack.run(recipe()))
    assert (states(table), table.meta["tasks_run"], table.meta["complete"]) == ("done reused", 1, True)  # its bundles


def test_results_that_are_not_the_recipes_are_left_alone(recipe, tmp_path):
    (theirs := tmp_path / "out/fields/a/candidates.ecsv").parent.mkdir(parents=True)
    theirs.write_text("mine")
    assert "--overwrite" in xstack.run(recipe()).meta["failed"]["a"] and theirs.read_text() == "mine"
    with pytest.raises(xstack.InputError, match=r"other\.toml did not make"):
        xstack.run(recipe(name="other.toml"))
    running = workspace(locate(tmp_path / "out/unfinished"), {}, overwrite=False)
    with running, pytest.raises(xstack.InputError, match="Another run"):
        xstack.run(recipe(), overwrite=True)
    assert states(xstack.run(recipe(), overwrite=True)) == "done reused"


def test_fields_share_a_cluster_and_write_to_a_url(recipe):
    path = recipe(output=f"memory://{uuid.uuid4().hex}/out")
    with Client(n_workers=2, threads_per_worker=1, processes=False, dashboard_address="127.0.0.1:0") as client:
        assert_the_three_movers(table := xstack.run(path))
        assert table.meta["scheduler"] == client.scheduler.address
    assert states(xstack.run(path)) == "reused reused"


def test_patches_give_the_whole_search_and_resume(tmp_path, monkeypatch):
    night = Night(shape=(170, 200), exposures=12, stars_per_mpx=2000, dither_px=3, seed=2)
    # Where four patches meet, on a seam, bright and crossing into a margin, and leaving the field.
    tracks = [(100, 85, 6, 4, 25), (99.5, 30, -2, 7, 16), (150, 130, -7, -3, 300), (201, 50, 7, 1, 40)]
    movers = [mover(night, *track) for track in tracks]
    cube = xstack.ingest(write(night, tmp_path / "frames", movers), tmp_path / "cube.zarr")
    whole = xstack.search(cube, pixels(3, 9))
    (path := tmp_path / "r.toml").write_text(
        'output = "out"\nrate = "3:9"\nrate_unit = "pix/h"\npatch = 120\n[[field]]\nname = "m"\ninputs = "cube.zarr"'
    )
    searched, find = [], patches.trace

    def interrupted_once(job, *arguments):
        stack = job.stack
        assert not isinstance(stack.image, AnyArray)
        searched.append(stack.bounds)
        tracks = find(job, *arguments)
        if len(searched) == 2:
            raise KeyboardInterrupt
        return tracks

    monkeypatch.setattr(patches, "trace", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        xstack.run(path)
    table = xstack.run(path)
    assert (len(searched), len(set(searched))) == (5, 4)
    assert (night.match(movers, table) >= 0).all()
    assert_same_objects(table, whole, tolerance=0.2)
    assert table.meta["fields"]["m"]["threshold"] == pytest.approx(whole.meta["threshold"], abs=0.5)
    assert xstack.report(tmp_path / "out").path.exists()
    assert len(xstack.verify(tmp_path / "out")) == len(table) and (table["level"][table["accepted"]] == 2).all()


def test_patches_of_a_mosaic_share_one_epoch_though_their_exposures_differ(tmp_path):
    late = replace(NIGHT, centre=(359.975, 60.0), span_h=8.0, seed=7)
    write(NIGHT, tmp_path / "frames/a", [mover(NIGHT, 40, 41, 4, -3, 30)])
    write(late, tmp_path / "frames/b", [mover(late, 50, 30, -2, 3, 20)])
    (path := tmp_path / "r.toml").write_text(
        f'output = "out"\n{SHARED}patch = 100\n[[field]]\nname = "m"\ninputs = "frames/*/*.fits"'
    )
    table = xstack.run(path)
    whole = xstack.search(tmp_path / "out/fields/m/cube.zarr", xstack.Linear([1, 4] * u.arcsec / u.hour))
    assert_same_objects(table, whole, tolerance=0.3)
    assert list(table["mjd_utc"]) == list(whole["mjd_utc"]) and len(table) == 2


def test_a_field_with_no_wcs_or_no_tracks_is_reused_like_any_other(tmp_path):
    def strip(index, hdu):
        del hdu.header["CTYPE*"], hdu.header["CDELT*"], hdu.header["PC*"]

    write(NIGHT, tmp_path / "data/a", [mover(NIGHT, 40, 41, 2, -3, 30)], strip)
    write(NIGHT, tmp_path / "data/b")
    (path := tmp_path / "r.toml").write_text(f'output = "out"\n{SHARED}{BOTH}')
    assert "rate_unit pix/h" in xstack.run(path).meta["failed"]["a"]
    path.write_text(f'output = "out"\n{SHARED}rate_unit = "pix/h"\n{BOTH}')
    for expected in ("done done", "reused reused"):
        table = xstack.run(path)
        assert (states(table), list(table["field"])) == (expected, ["a"]) and np.isnan(table["ra"]).all()
