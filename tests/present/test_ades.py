import re
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import astropy.units as u
import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from astropy.table import QTable
from astropy.time import Time
from hypothesis import given, settings
from hypothesis import strategies as st
from lxml import etree

import xstack
from tests.helpers import mover, pixels, write
from xstack.candidates.table import RESULT, as_ecsv
from xstack.errors import InputError
from xstack.evidence.bundle import BUNDLES, MANIFEST, Bundle, bundle_name, sha256
from xstack.paths import locate
from xstack.present.ades import FIELDS, ades
from xstack.present.ades_header import KEYS, read_header
from xstack.synthetic import ZERO_POINT, Night

PAGE = (Path(__file__).resolve().parents[2] / "docs" / "ades.md").read_text()
EXAMPLE = PAGE.split("```toml")[1].split("```")[0]
LEAST = 'submitter = "A. One"\nmeasurers = "B. Two"\ndesign = "Reflector"\naperture = 1.1\ndetector = "CCD"\n'
SCHEMAS = [etree.XMLSchema(file=str(files("ades") / f"data/xsd/{name}.xsd")) for name in ("submit", "general")]
POSITION = {
    **{"mjd_utc": 60000.25, "ra": 150.123456789, "dec": -10.5, "ra_err": 0.06, "dec_err": 0.15, "corr": 0.5},
    **{"snr": 10.0, "mag": 21.234, "mag_err": 0.11, "n": 10, "exposure_s": 600.0, "fwhm_arcsec": 1.234},
}


def candidate(count=3, site="688", bands=("r",), **changes):
    positions = [POSITION | {"mjd_utc": 60000.25 + k / 24} | changes for k in range(count)]
    return {"positions": positions, "site": site, "bands": bands}


def make_run(folder, abouts, accepted=True, ra=150.0, **columns):
    (folder / BUNDLES).mkdir(parents=True, exist_ok=True)
    manifest, count = "", len(abouts)
    for number, about in enumerate(abouts, 1):
        content = Bundle(about | {"id": number, "run": folder.name}, *[np.zeros(0)] * 8).to_bytes()
        (folder / BUNDLES / bundle_name(number)).write_bytes(content)
        manifest += f"{sha256(content)}  {bundle_name(number)}\n"
    (folder / BUNDLES / MANIFEST).write_text(manifest)
    values = {"ra": np.full(count, ra), "level": np.zeros(count, int), "accepted": np.full(count, accepted)}
    meta = {} if columns else {"evidence": sha256(manifest.encode())}
    (folder / RESULT).write_bytes(as_ecsv(QTable({"id": np.arange(1, count + 1), **values, **columns}, meta=meta)))
    return folder


def export(run, header=EXAMPLE, name="out.xml", **options):
    (run / "header.toml").write_bytes(header.encode())
    table = ades(run, run / "header.toml", run / name, **{"overwrite": True, **options})
    if len(table) and name.endswith(".xml"):
        valid(run / name)
    return table


def valid(path):
    tree = etree.parse(path)
    for schema in SCHEMAS:
        schema.assertValid(tree)
    return tree


def leaves(path):
    return [(each.getparent().tag, each.tag, each.text) for each in valid(path).iter() if not len(each)]


def assert_psv_equals_xml(run, header):
    export(run, header)
    export(run, header, "out.PSV")
    # The converter keeps its state in globals, so it needs a process of its own.
    subprocess.run([sys.executable, "-m", "ades.psvtoxml", run / "out.PSV", run / "converted.xml"], check=True)
    assert leaves(run / "converted.xml") == leaves(run / "out.xml")


def notes(table):
    return " ".join(table.meta["notes"])


@pytest.fixture
def run(tmp_path):
    return make_run(tmp_path / "run", [candidate()])


def test_each_field_holds_what_ades_means_by_it(run):
    table = export(run)
    first = {each.tag: each.text for each in valid(run / "out.xml").find(".//optical")}
    assert re.fullmatch("x[0-9a-z]{6}", first.pop("trkSub"))
    assert first == {
        **{"mode": "CCD", "stn": "688", "obsTime": "2023-02-25T06:00:00.000Z", "ra": "150.1234568"},
        **{"dec": "-10.5000000", "rmsRA": "0.100", "rmsDec": "0.170", "rmsCorr": "0.265", "astCat": "Gaia3"},
        **{"mag": "21.23", "rmsMag": "0.11", "band": "Sr", "photCat": "ATLAS2", "logSNR": "1.00", "seeing": "1.23"},
        **{"exp": "600", "notes": "K", "remarks": "Stack of 10 exposures; candidate 1"},
    }
    assert (len(table), table["nStack"][0], table["rmsRA"][0]) == (3, 10, 0.1 * u.arcsec)
    assert len(table.meta["notes"]) == 1


def test_the_official_converter_reads_the_psv_as_the_xml_whatever_the_text(tmp_path):
    run = make_run(tmp_path, [candidate(), candidate(2, mag=None, exposure_s=None, n=1)])
    awkward = r'"<b>Ø&amp; ]]> |\n# x\u0000\u0085\u2028\uffff 星"'
    keys = ("observers", "collaborators", "coinvestigators", "funding_source", "institution", "telescope", "software")
    header = LEAST + "".join(f"{key} = {awkward}\n" for key in keys) + f'comment = [{awkward}, "{"word " * 50}"]'
    assert_psv_equals_xml(run, header)
    assert ("obsContext", "fundingSource", "<b>Ø&amp; ]]> / # x 星") in leaves(run / "out.xml")


sizes = st.floats(0, 1e9) | st.floats(-6, 6).map(lambda power: 10**power) | st.none()
extremes = st.fixed_dictionaries(
    {
        **dict.fromkeys(("ra_err", "dec_err", "mag_err", "exposure_s", "fwhm_arcsec", "snr"), sizes),
        **{"ra": st.floats(0, 360), "dec": st.floats(-90, 90), "corr": st.floats(-1, 1) | st.none()},
        **{"mag": st.floats(-40, 60) | st.none(), "mjd_utc": st.floats(45000, 61000), "n": st.integers(1, 10**7)},
    }
)


@settings(max_examples=8)
@given(st.lists(extremes, min_size=5, max_size=10))
def test_any_values_are_valid(tmp_path_factory, changes):
    run = make_run(tmp_path_factory.mktemp("any"), [candidate(1, **each) for each in changes])
    assert len(export(run, f"min_positions = 1\n{EXAMPLE}")) == len(changes)


def test_values_at_the_edges(tmp_path):
    edge = {"ra": 359.99999999, "dec": -1e-9, "ra_err": 1e-4, "dec_err": 9e3, "corr": 1.0, "mag_err": 1e-5}
    row = export(make_run(tmp_path, [candidate(**edge, mjd_utc=60000.999999999, exposure_s=1e5)]), LEAST)[0]
    assert (row["ra"].value, row["rmsRA"].value, row["rmsCorr"], row["rmsMag"]) == (0, 0.2, 0, 0.01)
    assert (row["obsTime"], row["astCat"], np.isnan(row["exp"])) == ("2023-02-26T00:00:00.000Z", "UNK", True)
    assert re.search("0.2 arcsec .* by default.* UNK", notes(row.table))


@pytest.mark.parametrize(
    ("bands", "band"), [(["VR"], "VR"), (["r"], "r"), ([], ""), (["g", "r"], ""), (["G"], ""), (["L"], "")]
)
def test_a_magnitude_needs_a_band(tmp_path, bands, band):
    table = export(make_run(tmp_path, [candidate(bands=bands)]), LEAST)
    assert (table["band"][0], np.isnan(table["mag"][0])) == (band, not band)
    assert ("Magnitudes are left out" in notes(table)) == (not band)
    assert ("band r is not among" in notes(table)) == (band == "r")


def test_verdicts_choose_the_candidates_and_leave_their_names(tmp_path):
    run = make_run(tmp_path, [candidate()] * 6, accepted=[True] * 4 + [False] * 2)
    before = export(run)
    assert (set(before["id"]), len(set(before["trkSub"]))) == ({1, 2, 3, 4}, 4)
    assert "No verdicts were read" in notes(before)
    (run / "verdicts.csv").write_text("id,verdict\n1,false\n2,unsure\n3,real\n5,real\n")
    after = export(run)
    assert set(after["id"]) == {3, 4, 5}
    assert list(after["trkSub"][:6]) == list(before["trkSub"][6:])
    assert re.search("false: candidate 1.*unsure: candidate 2.*real: candidate 5", notes(after))
    (run / "mine.csv").write_text("id,verdict\n4,no\n")
    assert set(export(run, verdicts=run / "mine.csv")["id"]) == {1, 2, 3}


def test_a_recipe_keeps_its_fields_names_and_passes_over_one_with_no_wcs(tmp_path):
    fields = {name: make_run(tmp_path / "fields" / name, [candidate()]) for name in "ab"}
    make_run(tmp_path / "fields" / "c", [candidate(ra=None, dec=None)], ra=np.nan)
    table = export(make_run(tmp_path, [{}] * 3, field=["b", "a", "c"], field_id=[1, 1, 1]))
    assert list(table["trkSub"]) == [*export(fields["b"])["trkSub"], *export(fields["a"])["trkSub"]]
    assert len(set(table["trkSub"])) == 2
    assert "No position on the sky could be measured for candidate 3, left out" in notes(table)


def test_candidates_with_few_positions_are_named(tmp_path):
    run = make_run(tmp_path, [candidate(count) for count in (3, 2, 1, 0)])
    table = export(run, f"min_positions = 1\n{EXAMPLE}")
    assert list(table["id"]) == [1, 1, 1, 2, 2, 3]
    assert re.search("candidate 4, left out.* one .*candidate 3.* two .*candidate 2.*returns a whole", notes(table))
    assert list(export(run)["id"]) == [1, 1, 1, 2, 2]


@pytest.mark.parametrize("abouts", [[], [candidate(0)]])
def test_nothing_to_submit_leaves_no_file(tmp_path, abouts):
    (make_run(tmp_path, abouts) / "out.xml").write_text("earlier")
    with pytest.raises(InputError, match="--overwrite"):
        export(tmp_path, overwrite=False)
    table = export(tmp_path, LEAST)
    assert (len(table), table.colnames[2:]) == (0, list(FIELDS))
    assert "nothing to submit" in notes(table)
    assert not (tmp_path / "out.xml").exists()


def test_what_cannot_be_written_is_refused(run, tmp_path):
    with pytest.raises(InputError, match=r"end in \.xml or \.psv"):
        export(run, name="out.txt")
    (run / "folder.xml").mkdir()
    with pytest.raises(InputError, match="is a folder"):
        export(run, name="folder.xml")
    with pytest.raises(InputError, match="is 568, but exposures were read with --site 688"):
        export(run, f"{LEAST}site = 568")
    with pytest.raises(InputError, match="no WCS"):
        export(make_run(tmp_path / "blind", [candidate(ra=None, dec=None)], ra=np.nan))
    with pytest.raises(InputError, match="no evidence bundles"):
        export(make_run(tmp_path / "old", [candidate()], snr=[9.0]))
    assert not list(tmp_path.glob("*/out.*"))


@pytest.mark.parametrize("km", [[-1628.784, 1933.7, 6690.683], [464745.028, -129853010.259, 0.0]])
def test_a_spacecraft_is_written_with_its_position(tmp_path, km):
    run = make_run(tmp_path, [candidate(site="C53", observer_km=km)])
    table = export(run, LEAST)
    assert (table["sys"][0], table["ctr"][0], table["stn"][0]) == ("ICRF_KM", "399", "C53")
    np.testing.assert_allclose([table[f"pos{axis}"][0].to_value(u.km) for axis in "123"], km, atol=0.005, rtol=0)
    assert_psv_equals_xml(run, LEAST)
    assert not export(make_run(tmp_path, [candidate(site="-111.5,35.1", observer_km=km)]))["sys"][0]


def test_sites(tmp_path):
    run = make_run(tmp_path, [candidate(site=None)])
    for code in ("250", "C57", "248"):
        with pytest.raises(InputError, match="not fixed on the Earth"):
            export(run, f'{LEAST}site = "{code}"')
    with pytest.raises(InputError, match="needs longitude, latitude, altitude"):
        export(run, f"{LEAST}site = 247")
    assert "XXX is not in the installed list" in notes(export(run, f'{LEAST}site = "XXX"'))
    assert_psv_equals_xml(run, f'{LEAST}site = 247\nlongitude = -111.5\nlatitude = -35.1\naltitude = "2.2 km"')
    place = [text for _, tag, text in leaves(run / "out.xml") if tag.startswith("pos")]
    assert place[:3] == ["248.500000", "-35.100000", "2200.0"]


def read(folder, text):
    (folder / "header.toml").write_bytes(text.encode())
    return read_header(locate(folder / "header.toml"))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + EXAMPLE.replace("\n", "\r\n"),
        EXAMPLE.replace("\n[", "\n[obsContext."),
        """MPC_CODE = 688
        Submitter = "A. Submitter"
        observers = "A. Observer, B. Observer"
        measurer = ["A. Measurer"]
        comment = ""
        [Telescope]
        design = "Reflector"
        aperture = "110 cm"
        detector = "CCD"
        ast_cat = "Gaia DR3"
        phot-cat = "atlas-refcat2"
        band = "SR"
        astrometric_error_arcsec = "0.08"
        """,
        """observatory = "688"
        submitter.name = "A. Submitter"
        measurers = {names = ["A. Measurer"]}
        telescope = {design = "Reflector", aperture = "1.1-m", detector = "CCD"}
        defaults = {astCat = "gaia3", photCat = "ATLAS2", band = "Sr", rmsFit = "80 mas"}
        [[observers]]
        name = "A. Observer"
        [[observers]]
        name = "B. Observer"
        """,
    ],
)
def test_headers_as_people_type_them(tmp_path, text):
    assert read(tmp_path, text) == read(tmp_path, EXAMPLE)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('submitter = "A. One"\nmeasurers = [""]', "mpcCode, measurers.name, telescope.design, telescope.aperture, "),
        ("[telescope]\napperture = 1", "'telescope.apperture'. Did you mean telescope.aperture"),
        ('[mesurers]\nname = "A. One"', "Did you mean measurers.name"),
        ("site = 005", "not valid TOML.*straight quotes"),
        ("site = 5\nstn = 688", "given twice, as '005' and '688'"),
        ("site = true", "must be an observatory code"),
        ("aperture = 356", "from 0.001 to 50 m, not 356"),
        ("aperture = nan", "from 0.001 to 50 m"),
        ("astrometricError = 0", "from 0.01 to 60 arcsec"),
        ('astCat = "the one in the header"', "such as Gaia3"),
        (f'design = "{"x" * 36}"', "1 to 35 characters"),
        ("observers = [[]]", "must be text"),
    ],
)
def test_mistakes_in_the_header(tmp_path, text, message):
    with pytest.raises(InputError, match=f"header.toml.*{message}"):
        read(tmp_path, text)


def test_the_manual_has_every_key_and_field():
    assert [name for name in KEYS if f"`{name}`" not in PAGE] == []
    assert [name for name, (_, meaning) in FIELDS.items() if f"| `{name}` | {meaning} |" not in PAGE] == []


def test_a_searchs_positions_are_where_the_movers_were(tmp_path):
    night = Night(shape=(96, 96), exposures=12, centre=(0.0, 70.0), seed=2)
    movers = [mover(night, 47, 30, 5, -3, 300), mover(night, 40, 65, -4, 2, 25)]
    xstack.search(write(night, tmp_path / "in", movers), pixels(2, 8), output=tmp_path / "run")
    table = export(tmp_path / "run", EXAMPLE.replace("0.08", "0.01"))
    assert (list(table["id"]), list(table["nStack"]), set(table["exp"].value)) == ([1, 1, 1, 2, 2, 2], [4] * 6, {240})
    for row in table:
        truth, hours = movers[row["id"] - 1], (Time(row["obsTime"]).mjd - night.middle_mjd) * 24
        planted = night.wcs(0).pixel_to_world(truth.x + truth.vx * hours, truth.y + truth.vy * hours)
        east, north = planted.spherical_offsets_to(SkyCoord(row["ra"], row["dec"]))
        assert abs(east) < 3.5 * row["rmsRA"] < 0.7 * u.arcsec
        assert abs(north) < 3.5 * row["rmsDec"] < 0.7 * u.arcsec
        assert abs(row["mag"] - ZERO_POINT + 2.5 * np.log10(truth.flux)) < 4 * row["rmsMag"]
