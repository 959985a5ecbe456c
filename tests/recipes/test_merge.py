import astropy.units as u
import numpy as np
import pytest
from astropy.coordinates import SkyCoord

from xstack.candidates.table import COLUMNS, described
from xstack.recipes.merge import MERGED_COLUMNS, merge


def field(ra, dec, rate_ra, rate_dec, hour=0.0, snr=10.0, accepted=True):
    """Two hours around `hour`, with a FWHM of one arcsec."""
    mjd, count = 60000 + hour / 24, np.size(ra)
    given = {"ra": ra, "dec": dec, "rate_ra": rate_ra, "rate_dec": rate_dec, "mjd_utc": mjd, "snr": snr}
    values = dict.fromkeys(COLUMNS, 0.1) | given | {"id": np.arange(count) + 1, "flags": "", "accepted": accepted}
    table = described({name: np.broadcast_to(value, count) for name, value in values.items()}, COLUMNS)
    times = {"first_mjd_utc": mjd - 1 / 24, "last_mjd_utc": mjd + 1 / 24}
    table.meta["coverage"] = {**times, "fwhm_px": 2.0, "arcsec_per_px": 0.5}
    return table


def along(ra, dec, angle, rate, hour, **more):
    """Where astropy puts an object on a great circle."""
    start = SkyCoord(ra, dec, unit="deg")
    now, later = (start.directional_offset_by(angle * u.deg, rate * t * u.arcsec) for t in (hour, hour + 0.01))
    heading = now.position_angle(later).rad
    return field(now.ra.deg, now.dec.deg, rate * np.sin(heading), rate * np.cos(heading), hour, **more)


@pytest.mark.parametrize("start", [(150, 10, 40), (359.995, 60, 90), (20, 89.995, 5), (200, -89.999, 170)])
def test_one_object_at_two_epochs_is_one_row(start):
    table = merge({"a": along(*start, 20, 0), "b": along(*start, 20, 3, snr=12), "c": along(*start, 20, 1)})
    assert (list(table["field"]), list(table["also_in"])) == (["b"], ["a|c"])


def test_accepted_beats_flagged():
    table = merge({"a": field(1, 2, 3, 4, snr=50, accepted=False), "b": field(1, 2, 3, 4)})
    assert (list(table["field"]), list(table["accepted"])) == (["b"], [True])


@pytest.mark.parametrize(
    "other",
    [field(10, 0, 5, 4), field(10, 0.001, 5, 0), field(10, 0, 5, 0, hour=3), along(10, 0, 90, 5, 24)],
    ids=["motion", "position", "epoch", "night"],
)
def test_tracks_that_differ_stay_apart(other):
    assert len(merge({"a": field(10, 0, 5, 0), "b": other})) == 2


def test_two_objects_of_one_field_never_merge_even_through_another():
    table = merge({"a": field([10, 10.0001], 0, 5, 0), "b": field(10.00008, 0, 5, 0, snr=20)})
    assert [tuple(row) for row in table["field", "field_id", "also_in"]] == [("b", 1, "a"), ("a", 1, "")]


def test_fields_with_no_wcs_never_merge():
    blind = field(*[np.nan] * 4)
    blind.meta["coverage"]["arcsec_per_px"] = None
    assert len(merge({"a": blind, "b": blind, "c": field(1, 2, 3, 4)})) == 3


def test_no_fields_give_every_column():
    assert merge({}).colnames == list(MERGED_COLUMNS)


def test_many_tracks_pair_off():
    random = np.random.default_rng(0)
    ra, dec, east, north = random.uniform([-2, -2, -20, -20], [2, 2, 20, 20], (30_000, 4)).T
    later = field((ra + east / 3600 / np.cos(np.radians(dec))) % 360, dec + north / 3600, east, north, hour=1)
    table = merge({"a": field(ra % 360, dec, east, north), "b": later})
    assert len(table) == 30_000 and set(table["also_in"]) == {"b"}
