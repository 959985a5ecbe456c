import hashlib
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import xstack
from tests.helpers import mover, pixels, write
from xstack.candidates.table import COLUMNS
from xstack.cli.main import main
from xstack.evidence.bundle import Bundle
from xstack.evidence.stored import open_run
from xstack.synthetic import Night


@pytest.fixture
def run(awkward, tmp_path):
    return shutil.copytree(awkward.folder / "run", tmp_path / "run")


def test_a_bundle_gives_back_its_score_and_shows_its_source(run, awkward):
    opened = open_run(run)
    assert list(xstack.verify(run).values()) == [
        hashlib.sha256(path.read_bytes()).hexdigest() for path in sorted(run.glob("bundles/*.npz"))
    ]
    for index in np.flatnonzero(awkward.table["accepted"]):
        bundle, row = opened.bundle(index), awkward.table[index]
        a, b = bundle.pairs[:, bundle.used].sum(axis=1)
        assert (bundle.snr, a / b) == (pytest.approx(row["snr"], rel=1e-5), pytest.approx(row["flux"], rel=0.02))
        for picture in (bundle.stack(slice(None)), *(bundle.stack(bundle.stamp_group == k) for k in range(3))):
            middle = len(picture) // 2
            assert picture[middle - 1 : middle + 2, middle - 1 : middle + 2].sum() / 3 > 0.3 * row["snr"]
        assert bundle.about["inputs"] == awkward.table.meta["inputs"] and len(bundle.about["views"]) == 3


def test_one_changed_byte_anywhere_is_named(run, capsys):
    random = np.random.default_rng(0)
    for path in sorted((run / "bundles").iterdir()):
        content = path.read_bytes()
        for at in (0, random.integers(len(content)), len(content) - 1):
            path.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
            assert main(["verify", str(run)]) == 2 and path.name in capsys.readouterr().err
        path.unlink()
        assert main(["verify", str(run)]) == 2 and f"{path.name} is missing" in capsys.readouterr().err
        path.write_bytes(content)
    assert main(["verify", str(run)]) == 0


def test_a_changed_table_is_named(run):
    text = (table := run / "candidates.ecsv").read_text()
    for changed, named in (
        (text.replace(" True 2 ", " True 3 ", 1), "Candidate 1 .* in level"),
        (text.replace("dismissal: 0.02", "dismissal: 0.03"), "in settings"),
        (text.replace("certified_false_alarm: 0.", "certified_false_alarm: 0.0"), "in nulls"),
        (text[: text.rstrip().rindex("\n")], "lost the row"),
    ):
        assert changed != text
        table.write_text(changed)
        with pytest.raises(xstack.InputError, match=named):
            xstack.verify(run)


def test_a_changed_parquet_file_is_named(run):
    (run / "candidates.parquet").write_bytes(b"junk")
    with pytest.raises(xstack.InputError, match=r"candidates\.parquet differs"):
        xstack.verify(run)


def test_a_score_that_the_pairs_do_not_give_is_named_though_every_hash_is_redone(run):
    path, manifest, table = run / "bundles/000001.npz", run / "bundles/SHA256SUMS", run / "candidates.ecsv"
    before = [hashlib.sha256(each.read_bytes()).hexdigest() for each in (path, manifest)]
    path.write_bytes(replace(bundle := Bundle.from_bytes(path.read_bytes()), pairs=bundle.pairs * 0.99).to_bytes())
    for inner, outer, old in zip((path, manifest), (manifest, table), before, strict=True):
        outer.write_text(outer.read_text().replace(old, hashlib.sha256(inner.read_bytes()).hexdigest()))
    with pytest.raises(xstack.InputError, match=r"000001\.npz gives S/N"):
        xstack.verify(run)


def test_a_new_search_leaves_no_old_bundle_report_or_verdict_in_force(plain, tmp_path):
    xstack.search(plain.frames, plain.motion, differenced=True, threshold=4.5, output=tmp_path)
    xstack.report(tmp_path)
    (tmp_path / "verdicts.csv").write_text("id,verdict\n1,false\n")
    (tmp_path / "bundles/mine.txt").write_text("mine")
    xstack.search(plain.frames, plain.motion, differenced=True, threshold=9, output=tmp_path, overwrite=True)
    assert [path.name for path in tmp_path.glob("bundles/*.[nt]*")] in (
        ["000001.npz", "mine.txt"],
        ["mine.txt", "000001.npz"],
    )
    assert not (tmp_path / "report.html").exists() and not (tmp_path / "verdicts.csv").exists()
    assert next(tmp_path.glob("review-of-*.csv")).read_text() == "id,verdict\n1,false\n"


def test_a_result_of_format_1_opens_whole(tmp_path):
    run = shutil.copytree(Path(__file__).parent / "format_1", tmp_path / "run")
    [row] = open_run(run).candidates
    assert list(row.colnames) == list(COLUMNS) and row["accepted"] and np.isnan(row["false_tracks"])
    assert (row["x"].value, row["vx"].value) == pytest.approx((40, 5), abs=0.4) and xstack.report(run).path.exists()
    with pytest.raises(xstack.InputError, match="no bundles"):
        xstack.verify(run)


@pytest.mark.parametrize("stars", [0, 600], ids=["differenced", "stars"])
def test_positions_are_independent_with_honest_errors(tmp_path, stars):
    night = Night((420, 420), 18, fwhm=3.0, seeing_change=0.1, cloud_mag=0.4, stars_per_mpx=stars, sky=1e5, seed=4)
    random = np.random.default_rng(0)
    grid = np.mgrid[35:400:44, 35:400:44].reshape(2, -1).T + random.uniform(size=(81, 2))
    movers = [mover(night, x, y, 5, 3, random.uniform(10, 25)) for x, y in grid]
    table = xstack.search(
        write(night, tmp_path / "f", movers), pixels(4, 8), differenced=not stars, threshold=8, output=tmp_path
    )
    run, pulls = open_run(tmp_path), []
    for truth, row in zip(movers, night.match(movers, table), strict=True):
        if row >= 0 and len(found := run.bundle(row).about["positions"]) == 3:
            mjd, x, y, ra_err, dec_err = np.array(
                [[each[k] for k in ("mjd_utc", "x", "y", "ra_err", "dec_err")] for each in found]
            ).T
            hours = (mjd - night.middle_mjd) * 24
            pulls += [(x - truth.x - truth.vx * hours) / (2 * ra_err), (y - truth.y - truth.vy * hours) / (2 * dec_err)]
    # Positions read off a line would have a middle one that follows the other two.
    assert len(pulls) > 130 and np.abs(np.std(pulls, axis=0) - 1).max() < 0.2
    assert np.abs(np.corrcoef(np.transpose(pulls)) - np.eye(3)).max() < 0.25


def test_a_slow_tracks_picture_shows_no_point_that_is_not_there(tmp_path):
    """A ridge that drifts across the sky, as a ghost's edge does."""
    night, (y, x) = Night((160, 160), 24, fwhm=3.0, stars_per_mpx=1500), np.indices((160, 160))

    def edit(index, hdu):
        hdu.data += 60 * np.exp(-((np.hypot(x - 45 - night.hours[index], y - 45) - 25) ** 2) / 4).astype(np.float32)

    table = xstack.search(write(night, tmp_path / "f", [], edit), pixels(0, 3), threshold=7, output=tmp_path)
    assert len(table) > 3 and not table["accepted"].any()
    picture = open_run(tmp_path).bundle(0).stack(slice(None))
    inner = picture[(middle := len(picture) // 2) - 3 : middle + 4, middle - 3 : middle + 4]
    assert inner.max() < 1.5 * np.sort(picture, axis=None)[-25]
