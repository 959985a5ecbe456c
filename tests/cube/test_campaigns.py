"""Ingest of many nights, with a pointing that may move on between them."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from scipy.spatial import KDTree

import xstack
from tests.campaign import Campaign
from tests.helpers import write
from xstack.cube.astrometry import PixelMap, Sky
from xstack.cube.boxes import Box
from xstack.synthetic import ZERO_POINT

CAMPAIGN = Campaign(
    shape=(160, 160), nights=5, per_night=3, stars_per_mpx=3000, dither_px=4, seeing_change=0.1, cloud_mag=0.3
)
OVERLAPPING, APART = 27, 4  # au, at which the pointing's nightly step is two thirds of a frame, and over three frames


def ingest(campaign, folder, bodies=(), edit=lambda *_: None):
    frames = write(campaign, folder / "frames", bodies, edit)
    cube = xstack.ingest(frames, folder / "cube", differenced=not campaign.stars_per_mpx)
    assert cube.usable.sum() == campaign.exposures
    return cube


def errors(campaign, cube, bodies):
    """For each exposure, how far from the truth its bodies are in the cube, in pixels, and their share of its flux."""
    rows, (dy, dx) = [], np.mgrid[-6:7, -6:7]
    image, origin = cube.image.values, np.array([cube.x[0], cube.y[0]])
    for body in bodies:
        truth = campaign.truth(body)
        places = Sky(cube.wcs).to_pixels(campaign.wcs(0).pixel_to_world(*truth.xy.T)) - origin
        for index, (place, (x, y)) in enumerate(zip(places, np.rint(places).astype(int), strict=True)):
            stamp = image[index, y + dy, x + dx]
            centre = np.array([x, y]) + (stamp * [dx, dy]).sum(axis=(1, 2)) / stamp.sum()
            rows.append([*(centre - place), stamp.sum() / cube.flux_scale.values[index] / truth.flux[index]])
    rows = np.median(np.reshape(rows, (len(bodies), -1, 3)), axis=0)
    return rows[:, :2], rows[:, 2]


def followed(campaign):
    """Bright bodies that stay in the frames. The stars in their way are taken out."""
    au = campaign.follow_au or 120
    bodies = campaign.bodies(6, (au, au), (0, 2.5), (3000, 3000), eccentricity=(0, 0))
    bodies = [body for body in bodies if np.abs(campaign._trail(body)[0] - 80).max() < 70]
    tracks = KDTree(np.concatenate([campaign.truth(body).xy for body in bodies]))
    campaign.__dict__["stars"] = campaign.stars[tracks.query(campaign.stars[:, :2])[0] > 12]
    return bodies


@pytest.mark.parametrize(("follow_au", "stars"), [(None, 3000), (OVERLAPPING, 3000), (APART, 3000), (APART, 0)])
def test_positions_and_fluxes_hold_along_the_whole_strip(tmp_path, follow_au, stars):
    campaign = replace(CAMPAIGN, follow_au=follow_au, stars_per_mpx=stars, night_h=0.02, exposure_s=30)
    cube = ingest(campaign, tmp_path, bodies := followed(campaign))
    misses, shares = errors(campaign, cube, bodies)
    assert np.abs(misses).max() < 0.1
    np.testing.assert_allclose(shares, 1, atol=0.06)
    assert cube.zero_point == pytest.approx(ZERO_POINT, abs=0.04)


def middle_errors(campaign, cube):
    """Of each exposure's middle, from where it truly is on the grid."""
    middle = np.array([[80.0, 80.0]])
    maps = [
        PixelMap(Box(*box), 3, terms) for box, terms in zip(cube.footprint.values, cube.to_detector.values, strict=True)
    ]
    places = [Sky(cube.wcs).to_pixels(campaign.wcs(index).pixel_to_world(*middle.T)) for index in range(len(maps))]
    return np.concatenate([to_detector(place) - middle for to_detector, place in zip(maps, places, strict=True)])


def test_errors_at_the_edges_of_good_wcss_do_not_add_up(tmp_path):
    def edit(index, hdu):
        hdu.header["PC1_1"] *= 1.0015  # 0.15 px at each overlap, always the same way
        hdu.header["CRPIX2"] += 2 * (index // 2 == 3)  # and one night's are poor

    campaign = replace(CAMPAIGN, follow_au=OVERLAPPING, nights=8, per_night=2)
    assert np.abs(middle_errors(campaign, ingest(campaign, tmp_path, edit=edit))).max() < 0.2


@pytest.mark.parametrize(("follow_au", "groups"), [(35, 1), (APART, 5)])
def test_jittering_wcss_are_repaired_wherever_stars_are_shared(tmp_path, follow_au, groups):
    campaign = replace(CAMPAIGN, follow_au=follow_au, wcs_error_px=1.5, stars_per_mpx=6000)
    misses = middle_errors(campaign, ingest(campaign, tmp_path))
    assert np.ptp(misses.reshape(groups, -1, 2), axis=1).max() < 0.1


def test_a_distortion_is_not_carried_far_from_its_frame(tmp_path):
    def edit(_, hdu):
        hdu.header.update(CTYPE1="RA---TAN-SIP", CTYPE2="DEC--TAN-SIP", A_ORDER=3, B_ORDER=3, A_3_0=3e-8, B_3_0=0.0)

    campaign = replace(CAMPAIGN, follow_au=OVERLAPPING, stars_per_mpx=0)
    cube = ingest(campaign, tmp_path, edit=edit)
    assert "SIP" not in cube.wcs and np.abs(middle_errors(campaign, cube)).max() < 0.05


def test_with_no_zero_points_nights_that_share_no_stars_are_taken_to_be_equally_clear(tmp_path):
    campaign = replace(CAMPAIGN, follow_au=APART, nights=2, cloud_mag=0)
    cube = ingest(campaign, tmp_path, edit=lambda _, hdu: hdu.header.remove("MAGZP"))
    np.testing.assert_allclose(cube.flux_scale, 1, atol=0.03)
    assert "equally clear" in " ".join(xstack.info(cube)[-1]["notes"])


def test_a_night_of_poor_seeing_is_kept(tmp_path):
    campaign = replace(CAMPAIGN, follow_au=None, nights=3, stars_per_mpx=1200)
    campaign.__dict__["widths"] = np.repeat([2.0, 5.4, 2.0], 3)
    ingest(campaign, tmp_path)


@dataclass(frozen=True)
class Straying(Campaign):
    """On some nights the telescope is on other sky."""

    strays: tuple[tuple[int, float, float], ...] = ()  # night, and degrees in RA and Dec

    def wcs(self, index):
        wcs = super().wcs(index).deepcopy()
        wcs.wcs.crval += next((away for night, *away in self.strays if night == self.night[index]), 0)
        return wcs


def test_a_curved_chain_of_pointings_is_one_campaign_and_other_fields_are_not(tmp_path):
    curved = Straying(shape=(32, 32), nights=20, per_night=2, follow_au=1.3, strays=((7, 0, 2),))
    rows = xstack.info(write(curved, tmp_path / "curved"), differenced=True)
    assert [row["usable"] for row in rows] == (curved.night != 7).tolist() and "another field" in rows[14]["notes"][0]
    for nights in (2, 4):
        scattered = replace(curved, nights=nights, follow_au=None, strays=((1, 1, 0), (2, 0, 1), (3, 2, 2)))
        with pytest.raises(xstack.InputError, match=f"{nights} unrelated fields"):
            xstack.ingest(write(scattered, tmp_path / str(nights)), tmp_path / "cube", differenced=True)
