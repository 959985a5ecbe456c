import json
import shutil
import subprocess
import sys

import pytest
from astropy.table import Table

from tests.helpers import name_of, write
from xstack.cli.main import main

SEARCH = ["--differenced", "--rate", "1:4", "-o"]


def test_ingest_info_plan_and_search(plain, tmp_path, capsys):
    cube, run = str(tmp_path / "cube.zarr"), tmp_path / "run"
    assert main(["ingest", f"{plain.frames}/*.fits", "--differenced", "-o", cube]) == 0
    capsys.readouterr()
    assert main(["info", cube, "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert len(rows) == 12 and (rows[0]["exposure_s"], rows[0]["has_wcs"]) == (60, True)
    assert [rows[0]["ra"], rows[0]["dec"]] == pytest.approx(plain.night.centre)
    assert main(["info", str(plain.frames), "--differenced"]) == 0 and name_of(3) in capsys.readouterr().out
    assert main(["search", cube, *SEARCH, str(run), "--plan"]) == 0
    assert "Threshold" in capsys.readouterr().out and not run.exists()
    assert main(["search", cube, *SEARCH, str(run), "--angle", "-150:-90"]) == 0
    assert "1 accepted" in capsys.readouterr().out and Table.read(run / "candidates.ecsv")["accepted"].sum() == 1


def test_the_demo_finds_what_no_frame_shows(tmp_path, capsys):
    assert main(["demo", "-o", str(tmp_path)]) == 0
    assert "Found 5 of the 5 planted movers, and accepted 0 other" in capsys.readouterr().out
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


def test_help_loads_no_heavy_library():
    code = "import sys, xstack.cli.main as m; m.build_parser(); print({'numpy', 'dask', 'astropy'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def assert_refused(capsys, arguments, message, run):
    assert main(["search", *map(str, arguments)]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line and not (run / "candidates.ecsv").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--rate", "25:2"], "wrong order"),
        (["--rate", "fast"], "not a range"),
        (["--rate", "nan:3"], "finite"),
        (["--rate", "0:30000"], "too large to finish"),
        (["--rate", "0:1e30"], "too large to finish"),
        (["--rate", "500:510"], "No requested track joins"),
        (["--threshold", "7", "--false-alarm", "0.1"], "not both"),
        (["--false-alarm", "2"], "--false-alarm"),
        (["--memory", "lots"], "not a size"),
        (["--workers", "0"], "--workers"),
        (["--device", "cuda"], "--device cuda"),
        (["--hdu", "SCI"], "--hdu"),
        (["--treshold", "7"], "unrecognized"),
    ],
)
def test_bad_settings_get_one_message(plain, tmp_path, capsys, options, message):
    assert_refused(capsys, [plain.frames, *SEARCH, tmp_path, *options], message, tmp_path)
    # The mistake leaves nothing in the way of the corrected command.
    assert main(["search", str(plain.frames), *SEARCH, str(tmp_path)]) == 0


def test_bad_files_get_one_message(plain, tmp_path, capsys):
    run, folder = tmp_path / "run", tmp_path / "frames"
    folder.mkdir()
    assert_refused(capsys, [folder, *SEARCH, run], "no FITS files", run)
    assert_refused(capsys, [folder / "*.fits", *SEARCH, run], "no such FITS file", run)
    assert_refused(capsys, [folder / "cube.zarr", *SEARCH, run], "no such cube", run)
    shutil.copy(plain.frames / name_of(0), folder)
    assert_refused(capsys, [folder, *SEARCH, run], "the only exposure", run)
    for size in (0, 1000, 20000):
        (folder / "cut.fits").write_bytes((plain.frames / name_of(1)).read_bytes()[:size])
        assert_refused(capsys, [folder, *SEARCH, run], "cut.fits: truncated", run)
    timeless = write(plain.night, tmp_path / "timeless", edit=lambda _, hdu: hdu.header.remove("DATE-OBS"))
    assert_refused(capsys, [timeless, *SEARCH, run], "no observation time", run)


@pytest.mark.parametrize("degrees", [0.1, 3, 14])
def test_frames_of_different_sky_get_one_message(plain, tmp_path, capsys, degrees):
    frames = write(plain.night, tmp_path / "frames", edit=lambda i, hdu: hdu.header.set("CRVAL1", degrees * i))
    assert_refused(capsys, [frames, *SEARCH, tmp_path], "sky", tmp_path)
