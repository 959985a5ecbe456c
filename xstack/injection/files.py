"""The files of a completeness run."""

from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from astropy.table import QTable

from xstack.candidates.table import as_ecsv
from xstack.cube.astrometry import Sky
from xstack.errors import InputError
from xstack.injection import ossos
from xstack.injection.grid import as_zarr
from xstack.injection.populations import Lines, Population
from xstack.paths import Location, remove, write_whole
from xstack.workspace import Workspace

GRID, FAKES, CURVES, FIGURE, POINTINGS = (
    "completeness.zarr",
    "fakes.ecsv",
    "curves.ecsv",
    "completeness.png",
    "pointings.list",
)
RESULTS = (FAKES, GRID, CURVES, FIGURE, POINTINGS, "xstack.eff", "xstack2.eff")


class Results(NamedTuple):
    grid: xr.Dataset
    fakes: QTable
    curves: QTable
    survey: dict[str, str]  # OSSOS files, by name


def survey_files(fakes: QTable, curves: QTable, population: Population, band: str) -> dict[str, str]:
    field, sector = population.field, population.sector
    if not isinstance(population, Lines):
        raise InputError("They give an efficiency by rate, and an orbit search's depends on distance and inclination.")
    if not sector.wcs:
        raise InputError("The exposures have no WCS.")
    (corners, fill), sky = field.outline(), Sky(sector.wcs)
    corners = corners + field.stack.origin
    arcsec_per_px = float(np.sqrt(abs(np.linalg.det(sky.jacobian(corners.mean(axis=0)[None])[0]))))
    angle = float(np.degrees(sector.start)), float(np.degrees(sector.start + sector.width))
    files = ossos.eff_texts(
        fakes, curves, rate_arcsec_h_per_unit=1 if sector.in_arcsec else arcsec_per_px, angle=angle, band=band
    )
    where = sky.to_sky(corners)
    return {
        **files,
        POINTINGS: ossos.pointing_text(where.ra.deg, where.dec.deg, fakes.meta["mjd_utc"], fill, list(files)),
    }


def of_one_search(grid: dict[str, Any], candidates: dict[str, Any]) -> bool:
    """Whether a grid's metadata and a table's have the same exposures, motion and threshold."""
    motion = ("rate", "rate_unit", "angle", "distance", "inclination", "nearest")
    ours, theirs = (
        (sorted(meta.get("inputs", {}).values()), [meta.get("settings", {}).get(name) for name in motion])
        for meta in (grid, candidates)
    )
    return ours == theirs and abs(grid.get("threshold", 0) - candidates.get("threshold", 0)) < 0.05


def write_grid(grid: xr.Dataset, path: Location) -> None:
    """Its `zarr.json` goes first and comes back last, so that part of a grid never opens."""
    files = as_zarr(grid)
    remove(path / "zarr.json")
    remove(path)
    for name in sorted(files, key=lambda name: name == "zarr.json"):
        write_whole(path / name, files[name])


def write_results(results: Results, work: Workspace) -> None:
    """Everything is made before anything is replaced. `fakes.ecsv` comes last, and marks the end."""
    from xstack.present.completeness import figure  # matplotlib takes half a second to load.

    files = {name: text.encode() for name, text in results.survey.items()}
    files |= {
        CURVES: as_ecsv(results.curves),
        FIGURE: figure(results.fakes, results.curves),
        FAKES: as_ecsv(results.fakes),
    }
    work.require_owner()
    folder = work.root.parent
    for name in RESULTS:
        if name != GRID:
            remove(folder / name)
    write_grid(results.grid, folder / GRID)
    for name, content in files.items():
        write_whole(folder / name, content)
