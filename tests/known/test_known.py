"""Known objects, against the campaigns' independent N-body truth."""

from dataclasses import replace

import astropy.units as u
import numpy as np
import pytest
from astropy.table import QTable

import xstack
from tests.campaign import Campaign
from tests.helpers import write
from xstack.candidates.table import COLUMNS
from xstack.cli.main import main
from xstack.known import run, table
from xstack.synthetic import ZERO_POINT

GROUND = Campaign(shape=(128, 128), nights=3, per_night=6, stars_per_mpx=2000, dither_px=3, seed=1)
LEO = Campaign(shape=(160, 160), nights=1, per_night=16, night_h=1.6, observer="leo", follow_au=None, exposure_s=300)
NIGHT = replace(GROUND, shape=(192, 192), nights=1, per_night=16, follow_au=None, stars_per_mpx=0)


def made(campaign, folder, bodies):
    campaign.write(folder / "fits", bodies)
    return xstack.ingest(folder / "fits", folder / "cube.zarr")


def shifted(body, arcsec):
    """Its orbit, moved about this far north."""
    place = np.array(body.state[:3])
    north = np.cross(place, np.cross([0, 0, 1], place))
    place += north / np.linalg.norm(north) * body.delta * np.radians(arcsec / 3600)
    return replace(body, state=(*place.tolist(), *body.state[3:]))


def by_name(result):
    return result[np.argsort([int(name.removeprefix("body")) for name in result["ObjID"]])]


@pytest.fixture(scope="module")
def ground(tmp_path_factory):
    bodies = GROUND.bodies(4, distance=(35, 60), snr=(12, 30))
    return bodies, made(GROUND, folder := tmp_path_factory.mktemp("ground"), bodies), folder


@pytest.fixture(scope="module")
def leo(tmp_path_factory):
    bodies = LEO.bodies(3, distance=(1.8, 3), snr=(15, 40), eccentricity=(0, 0.3))
    return bodies, made(LEO, folder := tmp_path_factory.mktemp("leo"), bodies), folder


@pytest.mark.parametrize(("campaign", "name"), [(GROUND, "ground"), (LEO, "leo")], ids=["ground", "leo"])
@pytest.mark.parametrize(("error", "radius"), [(0, None), (2, None), (20, 25)])
def test_bodies_have_their_flux_and_their_offset(campaign, name, error, radius, request):
    bodies, cube, _ = request.getfixturevalue(name)
    orbits = [shifted(body, error) for body in bodies]
    found = by_name(xstack.stack(cube, campaign.orbits_table(orbits), radius=radius))
    assert len(found) == len(bodies)
    for row, body, orbit in zip(found, bodies, orbits, strict=True):
        truth, at = campaign.truth(body), np.abs(campaign.mjd_utc - row["mjd_utc"]).argmin()
        offset = (truth.radec - campaign.truth(orbit).radec)[at] * [3600 * np.cos(row["dec"]).value, 3600]
        assert row["accepted"]
        assert row["flux"] == pytest.approx(truth.flux[at], abs=3.5 * row["flux_err"])
        assert row["snr"] > 0.8 * body.snr - 3
        for axis, wanted in zip(("offset_east", "offset_north"), offset, strict=True):
            assert row[axis].value == pytest.approx(wanted, abs=4 * row[f"{axis}_err"].value + 0.05)
        assert [row["x"].value, row["y"].value] == pytest.approx(truth.xy[at], abs=0.7)
        if not error:
            assert row["forced_flux"] == pytest.approx(truth.flux[at], abs=3.5 * row["forced_flux_err"])


def test_blank_sky_is_standard_normal(tmp_path):
    campaign = replace(GROUND, shape=(256, 256))
    absent = [body for seed in range(5) for body in campaign.bodies(20, distance=(35, 60), seed=seed)]
    found = xstack.stack(made(campaign, tmp_path, []), campaign.orbits_table(absent))
    assert len(found) == 100
    assert abs(found["forced_snr"].mean()) < 0.3
    assert 0.8 < found["forced_snr"].std() < 1.2
    assert 0.02 < (found["chance"] < 0.1).mean() < 0.2
    assert not found["detected"].any()
    assert (found["flux_limit"] >= 3 * found["flux_err"]).all()


def test_the_command_writes_a_folder_that_the_others_read(ground, tmp_path, capsys):
    bodies, _, folder = ground
    GROUND.orbits_table([*bodies, shifted(bodies[0], 12), shifted(bodies[0], 9000)]).write(orbits := tmp_path / "o.csv")
    command = ["stack", str(folder / "cube.zarr"), "--orbits", str(orbits), "-o", str(output := tmp_path / "run")]
    assert main(command) == 0
    assert "5 of 6 orbits cross the exposures. 4 detected" in capsys.readouterr().out
    found = QTable.read(output / "candidates.ecsv")
    assert found.colnames == [*COLUMNS, *table.COLUMNS]
    assert (np.diff(found["snr"]) <= 0).all()
    assert len(xstack.verify(output)) == 5
    assert xstack.report(output).path.exists()
    assert main(command) == 2
    GROUND.orbits_table([shifted(bodies[0], 9000)]).write(orbits, overwrite=True)
    assert main([*command, "--overwrite"]) == 0
    empty = QTable.read(output / "candidates.ecsv")
    assert (len(empty), empty.colnames) == (0, found.colnames)


def test_only_the_same_orbits_resume(ground, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    bodies, cube, _ = ground
    GROUND.orbits_table(bodies).write(orbits := tmp_path / "o.csv")
    with monkeypatch.context() as patch:
        patch.setattr(run, "write_result", interrupt)
        with pytest.raises(KeyboardInterrupt):
            xstack.stack(cube, orbits, output=tmp_path / "run")
    GROUND.orbits_table(bodies[::-1]).write(orbits, overwrite=True)
    with pytest.raises(xstack.InputError, match="checksum"):
        xstack.stack(cube, orbits, output=tmp_path / "run")
    GROUND.orbits_table(bodies).write(orbits, overwrite=True)
    assert xstack.stack(cube, orbits, output=tmp_path / "run").meta["tasks_run"] == 0


@pytest.mark.parametrize(
    ("cards", "message"),
    [(("CTYPE", "CRVAL", "CRPIX", "PC", "CD"), "no WCS"), (("OBSGEO",), "--site"), ((), "inside the Sun")],
)
def test_bad_input_is_refused_before_ingest(cards, message, ground, tmp_path):
    def strip(_, hdu):
        for key in [key for key in hdu.header if key.startswith(cards)]:
            del hdu.header[key]
        return hdu

    write(replace(NIGHT, per_night=4), tmp_path / "fits", edit=strip)
    orbits = GROUND.orbits_table(ground[0] if cards else [replace(ground[0][0], state=(0,) * 6)])
    with pytest.raises(xstack.InputError, match=message):
        xstack.stack(tmp_path / "fits", orbits, output=tmp_path / "run")
    assert not (tmp_path / "run" / "cube.zarr").exists()


def test_a_line_search_names_its_candidates_and_lists_what_it_missed(tmp_path, capsys):
    seen, unknown, absent, faint = NIGHT.bodies(4, distance=(8, 12), snr=(20, 30), eccentricity=(0, 0.2))
    (slow,) = NIGHT.bodies(1, distance=(90, 100), snr=(20, 30), seed=1)
    made(NIGHT, tmp_path, [seen, unknown])
    bodies = [shifted(seen, 1.5), absent, NIGHT.with_snr(faint, 2), slow, shifted(seen, 3)]
    orbits = NIGHT.orbits_table(bodies)
    orbits["H"] = [ZERO_POINT - 2.5 * np.log10(each.flux) - 5 * np.log10(each.r * each.delta) for each in bodies]
    orbits.write(tmp_path / "o.csv")
    search = ["search", str(tmp_path / "cube.zarr"), "--rate", "6:16", "--nulls", "0", "-o", str(tmp_path / "run")]
    assert main([*search, "--known", str(tmp_path / "o.csv")]) == 0
    assert "5 known objects are in the field. 1 match a candidate" in capsys.readouterr().out
    found, known = QTable.read(tmp_path / "run/candidates.ecsv"), by_name(QTable.read(tmp_path / "run/known.ecsv"))
    first, second = NIGHT.match([seen, unknown], found)
    assert found["known"].filled("")[[first, second]].tolist() == ["body0", ""]
    assert found["known_north"][first].value == pytest.approx(-1.5, abs=0.4)
    assert known["candidate"].tolist() == [found["id"][first], 0, 0, 0, 0]
    assert known["in_range"].tolist() == [True, True, True, False, True]
    assert known["missed"][:4].tolist() == [False, True, False, False]
    assert known["expected_snr"][1] == pytest.approx(absent.snr, rel=0.15)
    assert len(xstack.verify(tmp_path / "run")) == len(found)

    recipe = 'output = "all"\nrate = "6:16"\nnulls = 0\n[[field]]\nname = "a"\ninputs = "cube.zarr"\nknown = "o.csv"\n'
    (tmp_path / "recipe.toml").write_text(recipe)
    assert sorted(xstack.run(tmp_path / "recipe.toml")["known"])[-1] == "body0"
    assert main([*search, "--overwrite"]) == 0
    assert not (tmp_path / "run/known.ecsv").exists()


def test_an_orbit_search_names_its_candidates(ground):
    bodies, cube, _ = ground
    orbits = GROUND.orbits_table([shifted(body, 1) for body in bodies])
    found = xstack.search(cube, xstack.Orbits([35, 60] * u.au, [0, 30]), known=orbits, nulls=0)
    assert found["known"][GROUND.match(bodies, found)].tolist() == orbits["ObjID"].tolist()
    assert found.known["in_range"].all()
    assert not found.known["missed"].any()
