"""Plant movers that no single frame shows, find them, and draw a frame beside the stack."""

from pathlib import Path
from typing import Any

import astropy.units as u
import numpy as np
from astropy.table import Table
from matplotlib.figure import Figure
from numpy.typing import NDArray

from xstack.api import likelihood_images, search
from xstack.cube.store import open_cube
from xstack.errors import InputError
from xstack.motion.linear import Linear
from xstack.synthetic import Mover, Night

NIGHT = Night(
    shape=(300, 400),
    exposures=60,
    seeing_change=0.1,
    cloud_mag=0.3,
    elongation=0.15,
    moffat_beta=3.0,
    dither_px=6,
    stars_per_mpx=1500,
    seed=1,
)
# x, y, vx, vy, and the S/N of an ideal stack
_PLANTED = (
    (90, 215, 9, 4, 16),
    (300, 220, -7, 8, 14),
    (200, 130, 11, -6, 13),
    (80, 70, 3, -9, 12),
    (330, 80, -12, -3, 11),
)
_RADIUS = 30


def _stack_along(images: Any, row: Any) -> NDArray:
    """The S/N around a candidate, with every exposure shifted to follow it."""
    hours = (images.mjd_utc.values - row["mjd_utc"]) * 24
    x = np.rint(row["x"] + row["vx"] * hours - images.x.values[0]).astype(int)
    y = np.rint(row["y"] + row["vy"] * hours - images.y.values[0]).astype(int)
    dy, dx = np.mgrid[-_RADIUS : _RADIUS + 1, -_RADIUS : _RADIUS + 1]
    cut = np.arange(len(x))[:, None, None], y[:, None, None] + dy, x[:, None, None] + dx
    scale = images.flux_scale.values[:, None, None]
    return (scale * images.psi.values[cut]).sum(axis=0) / np.sqrt((scale**2 * images.phi.values[cut]).sum(axis=0))


def _draw(cube: Any, found: Table, path: Path) -> None:
    images, middle = likelihood_images(cube).compute(), cube.sizes["exposure"] // 2
    frame = (cube.image[middle] / cube.noise[middle]).sel(
        y=slice(0, NIGHT.shape[0] - 1), x=slice(0, NIGHT.shape[1] - 1)
    )
    figure = Figure(figsize=(13, 4.4), layout="constrained")
    left, right = figure.subfigures(1, 2, width_ratios=(1, 1.45), squeeze=False)[0]
    field, panels = left.subplots(), right.subplots(2, max(1, len(found)), squeeze=False)
    field.imshow(frame, vmin=-2, vmax=8, cmap="gray", origin="lower")
    field.set(title=f"One frame of {NIGHT.exposures}, with the movers circled", xlabel="x", ylabel="y")
    right.suptitle("The same spots: in that frame (top), and stacked along each track (bottom)")
    for number, (row, single, stacked) in enumerate(zip(found, *panels, strict=False), 1):
        hours = (float(cube.mjd_utc[middle]) - row["mjd_utc"]) * 24
        x, y = row["x"] + row["vx"] * hours, row["y"] + row["vy"] * hours
        field.plot(x, y, "o", markersize=16, markerfacecolor="none", color="orange")
        field.annotate(str(number), (x, y), (9, 9), textcoords="offset points", color="orange")
        for axes, part, title in (
            (single, images.isel(exposure=[middle]), str(number)),
            (stacked, images, f"S/N {row['snr']:.1f}"),
        ):
            axes.imshow(_stack_along(part, row), vmin=-3, vmax=10, cmap="gray", origin="lower")
            axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(path, dpi=90)


def demo(output: str | Path = "xstack-demo", *, overwrite: bool = False, **options: Any) -> Table:
    """Simulate a night under `output`, search it, and return what was planted beside what was found."""
    folder = Path(output)
    if (folder / "demo.png").exists() and not overwrite:
        raise InputError(f"{folder} already holds a demo. Replace it with --overwrite, or choose another folder.")
    movers = [Mover(x, y, vx, vy, snr / NIGHT.snr_per_count) for x, y, vx, vy, snr in _PLANTED]
    frames = NIGHT.write(folder / "demo-frames", movers)
    motion = Linear(rate=[2, 10] * u.arcsec / u.hour)
    candidates = search(frames, motion, output=folder / "run", overwrite=overwrite, **options)
    rows, found = NIGHT.match(movers, candidates), Table(Table(candidates).as_array())
    hours = (found["mjd_utc"][:1].sum() - NIGHT.middle_mjd) * 24 if len(found) else 0
    table = Table(
        rows=[
            (m.x + m.vx * hours, m.y + m.vy * hours, m.vx, m.vy, m.flux * np.sqrt(NIGHT.information.mean()))
            for m in movers
        ],
        names=("x", "y", "vx", "vy", "snr_per_frame"),
        meta={"others": int(found["accepted"].sum() - (rows >= 0).sum())},
    )
    for name in ("x", "y", "vx", "vy", "snr"):
        table[f"found_{name}"] = np.append(found[name], np.nan)[rows]
    _draw(open_cube(folder / "run" / "cube.zarr"), found[rows[rows >= 0]], folder / "demo.png")
    return table
