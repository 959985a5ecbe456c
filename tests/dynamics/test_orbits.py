import gzip

import numpy as np
import pytest
from astropy.table import Table

from tests.dynamics.samples import EPOCH, drawn, mpcorb_line
from tests.helpers import DATA, needs_data
from xstack import InputError
from xstack.dynamics import kepler, planets
from xstack.dynamics.orbits import read_orbits

KEP = "ObjID FORMAT a e inc node argPeri ma epochMJD_TDB\n007 KEP 2.5 0.1 10 20 30 40 60800\n"
ELEMENTS = drawn(belt=3).round(5)
LINES = [mpcorb_line(name, *row) for name, row in zip(("00433", "K07Tf8A", "~0001"), ELEMENTS, strict=True)]
PREAMBLE = "MINOR PLANET CENTER ORBIT DATABASE\n\nDes'n     H     G   Epoch     M\n" + "-" * 160 + "\n"


def read(tmp_path, content):
    (path := tmp_path / "orbits").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_orbits(path)


@needs_data
def test_horizons_elements_and_states_agree():
    states, elements = (read_orbits(DATA / "horizons" / name) for name in ("orbits.csv", "orbits_kep.csv"))
    np.testing.assert_allclose(elements.states, states.states[:18], atol=1e-9)


def test_all_six_formats_in_one_table(tmp_path):
    expected, rows = read(tmp_path, KEP), []
    for prefix, origin, gm in (("", 0, kepler.GM_SUN), ("B", planets.sun(EPOCH), planets.GM.sum())):
        state = kepler.to_ecliptic(expected.states + origin)[0]
        row = {name: float(value) for name, value in kepler.elements(state, gm).items()}
        row |= dict(zip(("x", "y", "z", "xdot", "ydot", "zdot"), state, strict=True), epochMJD_TDB=EPOCH)
        row["t_p_MJD_TDB"] = EPOCH - row["since_perihelion"]
        rows += [row | {"ObjID": prefix + form, "format": prefix + form} for form in ("kep", "COM", "CART")]
    for table in (Table(rows), Table(rows).to_pandas()):
        miss_km = np.linalg.norm(read_orbits(table).states - expected.states, axis=1) * kepler.AU_KM
        assert miss_km == pytest.approx([0, 0, 0, 116, 116, 116], abs=3)  # DE440's barycentre is not DE421's.
    assert expected.ids.tolist() == ["007"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("b KEP 2.5 1.2 10 20 30 40 60800", "no orbit has a = 2.5 and e = 1.2"),
        ("b KEP -2.5 0.2 10 20 30 40 60800", "no orbit has"),
        ("b KEP 2.5 1 10 20 30 40 60800", "no orbit has.*COM"),
        ("b KEP 2.5 -0.1 10 20 30 40 60800", "e is -0.1"),
        ("b KEP 2.5 0.1 190 20 30 40 60800", "inc is '190'"),
        ("b KEP 2.5 0.1 10 nan 30 40 60800", "no value for node"),
        ("b KEP 0.001 0.1 10 20 30 40 60800", "the object is inside the Sun"),
        ("b KEP 4e8 0.1 10 20 30 40 60800", ".*lengths in au"),
        ("b KEP 1e300 0.1 10 20 30 40 60800", ".*lengths in au"),
        ("b COM 2.5 0.1 10 20 30 40 60800", "no value for q"),
        ("b EQN 2.5 0.1 10 20 30 40 60800", "FORMAT is 'EQN'"),
        ("b KEP 2.5 0.1 10 20 30 40 2460800.5", ".*Julian Date"),
        ("b KEP 2.5 0.1 10 20 30 40 100", ".*outside the ephemeris"),
        ("007 KEP 2.5 0.1 10 20 30 40 60800", "007 is also on line 2"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_an_impossible_row_is_named(tmp_path, row, message):
    with pytest.raises(InputError, match=f"orbits, line 3: {message}"):
        read(tmp_path, KEP + row)


@pytest.mark.parametrize(
    "content",
    [
        "".join(LINES),
        "\ufeff" + "".join(line[:103] + "\r\n" for line in LINES).rstrip(),
        "".join(LINES).replace("\n", "\r"),
        PREAMBLE + "\n".join(LINES),
        gzip.compress((PREAMBLE + "".join(LINES)).encode()),
    ],
    ids=["bare", "windows", "mac", "preamble", "gzip"],
)
def test_mpcorb(tmp_path, content):
    orbits = read(tmp_path, content)
    assert orbits.ids.tolist() == ["433", "2007 TA418", "620001"]
    assert (orbits.epoch_tdb[0], orbits.h[0], orbits.g[0]) == (60800, 15.25, 0.15)
    np.testing.assert_allclose(kepler.to_ecliptic(orbits.states), kepler.from_keplerian(*ELEMENTS.T), atol=1e-12)


def test_mpcorb_without_h(tmp_path):
    assert np.isnan(read(tmp_path, mpcorb_line("00001", *ELEMENTS[0], h="")).h).all()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (LINES[1][:100] + "\n", "cut short"),
        (" " + LINES[1], "cut short, or not in MPCORB's"),
        (LINES[1].replace("K2555", "K252V"), "the epoch"),
        (LINES[1].replace("15.25", "15.x5"), "H is '15.x5'"),
        (mpcorb_line("00002", 2, 1.5, 1, 1, 1, 1), "no orbit has"),
    ],
)
def test_a_damaged_mpcorb_line_is_named(tmp_path, line, message):
    with pytest.raises(InputError, match=f"line 5: {message}"):
        read(tmp_path, PREAMBLE + line + LINES[0])


def test_a_cut_gzip_file(tmp_path):
    with pytest.raises(InputError, match="cannot be unzipped"):
        read(tmp_path, gzip.compress("".join(LINES).encode())[:-20])
