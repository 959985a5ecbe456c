"""One figure of what the search recovered, what it lost, and how well it measured."""

import io
import textwrap
from typing import Any

import numpy as np
from astropy.table import QTable
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray
from scipy.special import expit
from scipy.stats import ncx2

from xstack.injection.curves import counted, fitted_by, groups
from xstack.injection.intervals import CONFIDENCE, wilson

_Fakes = dict[str, NDArray]
_STAGES = ("threshold", "screen", "masked", "merged", "off_field", "outside_bank")
_LEGEND: dict[str, Any] = {"fontsize": 8, "frameon": False}
_SHARE = (-0.03, 1.03)


def _only(fake: _Fakes, chosen: NDArray) -> _Fakes:
    return {name: values[chosen] for name, values in fake.items()}


def _shares(axes: Axes, x: NDArray, found: NDArray, most: int) -> None:
    bins = groups(x, most)
    recovered, injected = np.array([found[part].sum() for part in bins]), np.array([len(part) for part in bins])
    share, middle = recovered / injected, [x[part].mean() for part in bins]
    bars = abs(np.array(wilson(recovered, injected)) - share)
    axes.errorbar(middle, share, bars, fmt="o", color="k", ms=3, lw=0.8, label=f"fakes, {CONFIDENCE:.0%} interval")


def _completeness(axes: Axes, fake: _Fakes, fit: Any, line: _Fakes, meta: dict) -> None:
    _shares(axes, fake["at"], fake["recovered"], 25 if fit["all_rates"] else 14)
    # The degrees of freedom are the flux, and the four or six coordinates of the track that the search maximises over.
    freedom = 7 if "distance" in fake else 5
    ideal = ncx2.sf(meta["threshold"] ** 2, freedom, np.minimum(line["snr"], meta["threshold"] + 10) ** 2)
    axes.plot(line["at"], ideal, "--", color="0.5", label=f"ideal at S/N {meta['threshold']:.1f}")
    text = textwrap.fill(f"No fit: {fit['note']}", 32)
    if not fit["note"]:
        curve = fit["plateau"] * expit(2.5 * np.log10(line["flux"] / fit["flux50"]) / fit["width"])
        axes.plot(line["at"], curve, color="C3", label="logistic fit")
        names = ("m50" if meta["axis"] == "mag" else "flux50", "plateau", "width")
        digits = [int(np.clip(1 - np.floor(np.log10(fit[f"{name}_err"])), 0, 12)) for name in names]
        text = "\n".join(f"{n} {fit[n]:.{d}f} ± {fit[f'{n}_err']:.{d}f}" for n, d in zip(names, digits, strict=True))
    axes.text(0.03, 0.98, text, transform=axes.transAxes, va="top", size=8)


def _losses(axes: Axes, fake: _Fakes, span: NDArray) -> None:
    edges = np.linspace(span[0], span[1], int(np.clip(len(fake["at"]) // 20, 1, 20)) + 1)
    total, below = np.maximum(np.histogram(fake["at"], edges)[0], 1), np.zeros(len(edges) - 1)
    flags = sorted(set(fake["lost_at"][~fake["recovered"]].tolist()) - set(_STAGES))
    colours = [*colormaps["tab20"](np.r_[0:20:2, 1:20:2])] * (1 + len(flags))
    for stage, colour in reversed(list(zip((*_STAGES, *flags), colours, strict=False))):
        if (lost := fake["lost_at"] == stage).any():
            above = below + np.histogram(fake["at"][lost], edges)[0] / total
            axes.stairs(above, edges, baseline=below, fill=True, color=colour, lw=0, label=f"{stage} ({lost.sum():,})")
            below = above


def _spread(axes: Axes, at: NDArray, values: NDArray, colour: str, label: str) -> None:
    if bins := groups(at, 12):
        low, median, high = np.array([np.quantile(values[part], (0.16, 0.5, 0.84)) for part in bins]).T
        middle = [at[part].mean() for part in bins]
        axes.fill_between(middle, low, high, color=colour, alpha=0.2)
        axes.plot(middle, median, "o-", color=colour, ms=3, lw=1, label=label)
    axes.axhline(0, color="0.5", lw=0.6)
    axes.margins(y=0.15)


def _biases(flux: Axes, position: Axes, fake: _Fakes) -> None:
    offset = fake["found_x"] - fake["x"] + 1j * (fake["found_y"] - fake["y"])
    offset *= np.exp(-1j * np.arctan2(fake["vy"], fake["vx"]))
    _spread(flux, fake["at"], 100 * (fake["found_flux"] / fake["flux"] - 1), "C0", "median and central 68%")
    _spread(position, fake["at"], offset.real, "C0", "along the track")
    _spread(position, fake["at"], offset.imag, "C1", "across it")


def _coverage(field: Axes, direction: Axes, fake: _Fakes) -> None:
    cells = int(np.clip(np.sqrt(len(fake["x"]) / 25), 1, 24))
    total, x, y = np.histogram2d(fake["x"], fake["y"], cells)
    share = np.histogram2d(fake["x"], fake["y"], (x, y), weights=fake["recovered"])[0] / np.where(total, total, np.nan)
    mesh = field.pcolormesh(x, y, share.T, vmin=min(0.8, np.nanmin(share)), vmax=1)
    field.figure.colorbar(mesh, cax=field.inset_axes((1.02, 0, 0.04, 1)), ticks=MaxNLocator(5, steps=[1, 2, 5]))
    turned, signed = fake["angle"] % 360, (fake["angle"] + 180) % 360 - 180
    angle = fake.get("inclination", signed if np.ptp(signed) < np.ptp(turned) - 30 else turned)
    _shares(direction, angle, fake["recovered"], 12)


def _draw(page: Figure, fakes: QTable, fits: QTable, bottom: float) -> None:
    fake, meta, by = counted(fakes), fakes.meta, fitted_by(fakes.meta)
    angle = "inclination" if "inclination" in fake else "direction"
    if not len(fake["m"]):
        page.text(0.5, 0.6, "No fake lies inside the searched field, rates and directions.", ha="center")
        return
    flux = np.geomspace(fake["flux"].min() / 1.05, fake["flux"].max() * 1.05, 300)
    line = {"flux": flux, "snr": flux * np.median(fake["ideal_snr"] / fake["flux"]), "at": np.log10(flux)}
    fake["at"], label = np.log10(fake["flux"]), "log10 flux (counts)"
    if meta["axis"] == "mag":
        fake["at"], line["at"], label = fake["m"], meta["zero_point"] - 2.5 * line["at"], "magnitude"
    span, whole, middle = np.sort(line["at"][[0, -1]]), fits[-1], (0.96 + bottom) / 2
    grid = {"left": 0.05, "right": 0.99}
    shown = [-1, *range(len(fits) - 1)] if len(fits) > 2 else [-1]
    upper = page.add_gridspec(1, len(shown), top=0.92, bottom=middle + 0.05, wspace=0.1, **grid)
    for axes, index in zip(upper.subplots(squeeze=False)[0], shown, strict=True):
        fit, part = fits[index], fake if index < 0 else _only(fake, fake["range"] == index)
        _completeness(axes, part, fit, line, meta)
        ends = f"{fit[f'{by}_low'].value:.3g} to {fit[f'{by}_high'].value:.3g} {meta[f'{by}_unit']}"
        axes.set(xlim=span, ylim=(_SHARE[0], 1.28), yticks=np.linspace(0, 1, 6), xlabel=label)
        axes.set_title(f"{f'All {by}s' if index < 0 else ends} ({fit['n']:,})", size=10, y=1)
        axes.tick_params(labelleft=index < 0)
    page.axes[0].set_ylabel("completeness")
    page.legend(*page.axes[0].get_legend_handles_labels(), loc="upper center", ncols=3, frameon=False)

    panels = page.add_gridspec(1, 5, top=middle - 0.05, bottom=bottom, wspace=0.36, **grid).subplots(squeeze=False)[0]
    losses, flux_bias, position_bias, direction, field = panels
    _losses(losses, fake, span)
    _biases(flux_bias, position_bias, _only(fake, fake["recovered"]))
    least = np.median(fake["flux"]) if whole["note"] else whole["flux50"] * 10 ** (1.2 * whole["width"])
    least = min(least, np.quantile(fake["flux"], 0.8))
    _coverage(field, direction, _only(fake, fake["flux"] >= least))
    bright = (
        f"mag < {meta['zero_point'] - 2.5 * np.log10(least):.1f}" if label == "magnitude" else f"flux > {least:.3g}"
    )
    losses.set(xlim=span, ylim=(0, 1), xlabel=label, ylabel="share of fakes")
    flux_bias.set(xlim=span, xlabel=label, ylabel="measured / true flux - 1 (%)")
    position_bias.set(xlim=span, xlabel=label, ylabel="measured - true position (pix)")
    direction.set(ylim=_SHARE, xlabel=f"{angle} (deg)", ylabel="completeness")
    field.set(xlabel="x (pix)", ylabel="y (pix)")
    box = field.get_position()
    field.set_position((box.x0, box.y0, box.width - 0.035, box.height))
    titles = "Where fakes were lost", "Flux bias", "Position bias", f"{angle.title()}, {bright}", f"Field, {bright}"
    for axes, title in zip(panels, titles, strict=True):
        axes.set_title(title, size=10, y=1)
        if axes is not direction and axes.get_legend_handles_labels()[0]:
            axes.legend(loc="upper left" if label == "magnitude" else "upper right", **_LEGEND)


def figure(fakes: QTable, curves: QTable) -> bytes:
    """A PNG of the fakes that count, with their logistic fits from `curves`."""
    notes = [line for note in fakes.meta["notes"] for line in textwrap.wrap(note, 200)]
    height = 7.6 + 0.17 * len(notes)
    page = Figure(figsize=(16, height))
    _draw(page, fakes, curves[curves["form"] == "logistic"], bottom=1 - 7 / height)
    page.text(0.05, 0.01, "\n".join(notes), size=9, va="bottom", parse_math=False)
    page.savefig(png := io.BytesIO(), format="png", dpi=110, pil_kwargs={"compress_level": 3})
    return png.getvalue()
