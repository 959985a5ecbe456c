"""What the report shows of each candidate: its row, its stamps in 8 bits, and its light curve."""

import base64
import json
from typing import Any

import numpy as np
from astropy.table import QTable
from numpy.typing import NDArray

from xstack.candidates.vet import MEANINGS, names
from xstack.evidence.bundle import Bundle, sha256
from xstack.evidence.stored import Run

MOST_PICTURED, MOST_POINTS = 2000, 100
_FRAMES, _FRAME_SNR = (3, 12), 4.0
# A stamp's byte is this times asinh(S/N): steps of 0.07 in the noise, and of 7% up to S/N 4,000.
_CODES_PER_ASINH, _NO_DATA = 14, -128


def records(table: QTable) -> list[dict[str, Any]]:
    """Rows without units. ECSV reads empty text as missing."""
    columns = {}
    for name in table.colnames:
        values = table[name].value
        blank = {"U": "", "f": np.nan}.get(values.dtype.kind, 0)
        columns[name] = (values.filled(blank) if hasattr(values, "filled") else values).tolist()
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def rounded(values: NDArray) -> list[float]:
    return [float(f"{value:.5g}") for value in values.tolist()]


def _encoded(snr: NDArray, covered: NDArray) -> str:
    codes = np.rint(_CODES_PER_ASINH * np.arcsinh(np.nan_to_num(snr.astype(float)))).clip(-127, 127)
    return base64.b64encode(np.where(covered & np.isfinite(snr), codes, _NO_DATA).astype(np.int8).tobytes()).decode()


def _stamps(bundle: Bundle, snr: float) -> dict[str, Any]:
    def stack(slices: NDArray) -> str | None:
        return _encoded(bundle.stack(slices), bundle.stamp_weights[slices].any(axis=0)) if len(slices) else None

    every = np.arange(len(bundle.stamps))
    frames = int(np.clip(np.nan_to_num(snr).clip(0, 1e3) ** 2 / _FRAME_SNR**2, *_FRAMES))
    return {
        "shape": bundle.with_stars.shape,
        "scale": bundle.about["stamp_scale"],
        "fwhm": bundle.about["fwhm"],
        "stack": stack(every),
        "with_stars": _encoded(bundle.with_stars, bundle.with_stars != 0),
        "thirds": [stack(every[bundle.stamp_group == third]) for third in range(3)],
        "frames": [stack(part) for part in np.array_split(every, frames) if len(part)],
    }


def _light_curve(bundle: Bundle) -> dict[str, Any]:
    """Used and left-out exposures are binned apart, so that a cosmic ray stays out of the curve."""
    hours = (bundle.mjd_utc - bundle.mjd_utc[0]) * 24
    per_point = -(-len(hours) // MOST_POINTS)
    bins = np.arange(len(hours)) // per_point

    def points(chosen: NDArray) -> dict[str, list[float]]:
        sums = np.array([np.bincount(bins[chosen], each[chosen]) for each in (chosen, hours, *bundle.pairs)], float)
        count, time, a, b = sums[:, sums[0] > 0]
        b[b <= 0] = np.nan
        return {"hours": rounded(time / count), "flux": rounded(a / b), "error": rounded(b**-0.5)}

    used = bundle.used & (bundle.pairs[1] > 0)
    return {"used": points(used), "left_out": points(~used), "per_point": per_point, "exposures": len(hours)}


def candidate_rows(run: Run, table: QTable) -> dict[str, Any]:
    """`table` is the run's candidates with their verdicts."""
    rows = records(table)
    for index, row in enumerate(rows):
        row["digest"] = run.digest(index)
    bundled = sorted((i for i, row in enumerate(rows) if row["digest"]), key=lambda i: not rows[i]["accepted"])
    for index in bundled[:MOST_PICTURED]:
        if bundle := run.bundle(index):
            stamps = _stamps(bundle, rows[index]["snr"])
            rows[index].update(stamps=stamps, curve=_light_curve(bundle), views=bundle.about["views"])
    identity = [[row[name] for name in ("id", "digest", "mjd_utc", "x", "y", "snr")] for row in rows]
    return {
        "rows": rows,
        "hash": sha256(json.dumps(identity).encode()),
        "meanings": {name: table[name].info.description for name in table.colnames},
        "flags": {names(flag): meaning for flag, meaning in MEANINGS.items()},
        "coding": {"per_asinh": _CODES_PER_ASINH, "no_data": _NO_DATA},
        "most_pictured": MOST_PICTURED if len(bundled) > MOST_PICTURED else None,
    }
