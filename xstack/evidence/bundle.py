"""One candidate's evidence in one file, from which its score can be worked out again."""

import hashlib
import io
import json
import math
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

BUNDLE_FORMAT = 1
BUNDLES = "bundles"  # a run's folder that holds them, and these files
MANIFEST, SCORES, EXPOSURES, SUMMARY = "SHA256SUMS", "scores.ecsv", "exposures.ecsv", "summary.json"
ORBITS = "orbits.ecsv"


@dataclass(frozen=True)
class Bundle:
    """Exposures and slices are in order of time. `docs/formats.md` lists the keys of `about`."""

    about: dict[str, Any]
    mjd_utc: NDArray  # (exposure,)
    pairs: NDArray  # (2, exposure): A and B, such that A / B is a flux in the reference exposure's counts
    used: NDArray  # (exposure,): false for an outlier, under a stronger mover, or off the data
    group: NDArray  # (exposure,): which third of the track's information, from 0
    stamps: NDArray  # (slice, y, x): S/N per pixel of consecutive used exposures, shifted along the track
    stamp_weights: NDArray  # (slice, y, x): their information, in any unit
    stamp_group: NDArray  # (slice,)
    with_stars: NDArray  # (y, x): S/N per pixel of the whole stack, with the static sky left in

    @property
    def snr(self) -> float:
        """The pairs' sum, less what the static sky's fit and crossing movers account for."""
        terms = self.about["score"]
        a, b = self.pairs[:, self.used].sum(axis=1) - [terms["sky_a"], terms["sky_b"]]
        return float(a / np.sqrt(b) - terms["borrowed"])

    def stack(self, slices: NDArray | slice) -> NDArray:
        """S/N per pixel of some of the slices together."""
        weights = self.stamp_weights[slices].astype(float)
        return (self.stamps[slices] * np.sqrt(weights)).sum(axis=0) / np.sqrt(weights.sum(axis=0) + 1e-30)

    def to_bytes(self) -> bytes:
        about = np.frombuffer(json.dumps(self.about, allow_nan=False).encode(), np.uint8)
        np.savez_compressed(content := io.BytesIO(), **{**vars(self), "about": about})
        return content.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Bundle":
        with np.load(io.BytesIO(content)) as saved:
            arrays = {each.name: saved[each.name] for each in fields(cls)}
        return cls(**{**arrays, "about": json.loads(arrays["about"].tobytes())})


def plain(value: Any) -> Any:
    """As JSON can hold it. It has no NaN."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def bundle_name(number: int) -> str:
    """For a candidate's id."""
    return f"{number:06d}.npz"


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
