"""One detector's masters: which of them suit an exposure, and how they are stored and applied."""

import io
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import xxhash
from numpy.typing import NDArray

from xstack.cube.frame import Chip, Frame
from xstack.cube.overscan import Amplifiers
from xstack.paths import Location, is_local, locate, reaching, write_whole

Key = tuple[str, tuple[int, int]]
_MOST_STRETCH = 10  # Scaling a dark also scales whatever of the bias is left in it.
_BLOCK_PIXELS = 2**16


@dataclass(frozen=True)
class Master:
    """A flat is stored as its inverse."""

    file: str
    frames: int
    level: float  # of its frames, as they were read
    whole: bool  # They held whole counts, so were raw.
    holds_bias: bool
    scale: float = 1.0

    @property
    def count(self) -> str:
        return f"{self.frames} frame{'s' * (self.frames > 1)}"


@dataclass(frozen=True)
class Detector:
    name: str
    shape: tuple[int, int]
    amplifiers: Amplifiers  # only if the pixels bear them out
    overscan: float  # its level
    noise: float  # of the sky
    whole: bool
    bias: Master | None = None
    darks: dict[float | None, Master] = field(default_factory=dict)  # by exposure time
    flats: dict[str | None, Master] = field(default_factory=dict)  # by the filter of the exposures that it serves

    @property
    def pedestal(self) -> float:
        """The level of a raw pixel with no light; 0 if it is not known."""
        masters = [master.level for master in (self.bias, *self.darks.values()) if master and master.holds_bias]
        return max(self.overscan, min(masters, default=0.0))

    def dark_for(self, seconds: float | None, *, debiased: bool = False) -> tuple[Master, float] | None:
        """A dark, and the factor that scales it to an exposure."""
        suited = [
            length
            for length, dark in self.darks.items()
            if (not debiased and same_length(length, seconds))
            or (not dark.holds_bias and (not dark.whole or (seconds or 0) <= _MOST_STRETCH * (length or np.inf)))
        ]
        for length in nearest_length(suited, seconds):
            dark = self.darks[length]
            return dark, seconds / length if seconds and length and not dark.holds_bias else 1.0
        return None


def key_of(frame: Frame, chip: Chip) -> Key:
    return chip.name if len(frame.chips) > 1 else "", chip.shape


def same_length(first: float | None, second: float | None) -> bool:
    return first is None or second is None or abs(first - second) <= 0.01 + 0.02 * second


def nearest_length(lengths: Collection[float | None], seconds: float | None) -> list[float | None]:
    """The same length, else the shortest that is longer, else the longest; or nothing."""
    if same := [length for length in lengths if same_length(length, seconds)]:
        return [min(same, key=lambda length: abs((length or 0) - (seconds or 0)))]
    known = sorted(length for length in lengths if length)
    return [*([length for length in known if length > (seconds or 0)][:1] or known[-1:])]


def save(folder: Location, pixels: NDArray) -> Location:
    """Write pixels under a name that follows from them, so that no cached copy is ever stale."""
    np.save(buffer := io.BytesIO(), pixels)
    write_whole(path := folder / f"{xxhash.xxh3_128_hexdigest(buffer.getbuffer())}.npy", buffer.getbuffer())
    return path


@lru_cache(maxsize=4)
def _fetch(file: str) -> NDArray:
    with reaching(file):
        return np.load(io.BytesIO(locate(file).read_bytes()))


def load(file: str) -> NDArray:
    return np.asarray(np.load(file, mmap_mode="r")) if is_local(locate(file)) else _fetch(file)


def correct(
    image: NDArray, offsets: Sequence[tuple[Master, float]], flat: Master | None = None, variance: NDArray | None = None
) -> None:
    """Subtract scaled masters and divide by a flat, in place, by blocks that stay in the processor's cache."""
    terms = [(load(master.file), factor) for master, factor in offsets]
    inverse, scale = (load(flat.file), flat.scale) if flat else (None, 1.0)
    step = max(1, _BLOCK_PIXELS // image.shape[1])
    for rows in (slice(y, y + step) for y in range(0, len(image), step)):
        for pixels, factor in terms:
            image[rows] -= pixels[rows] if factor == 1 else np.float32(factor) * pixels[rows]
        if inverse is not None:
            gain = inverse[rows] if scale == 1 else inverse[rows] / np.float32(scale)
            image[rows] *= gain
            if variance is not None:
                variance[rows] *= gain * gain
