"""The tracks that a search may find, on one stack: all that the engine knows of a motion model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray


class Region(Protocol):
    """A set of velocities, in px/h."""

    @property
    def fastest(self) -> float: ...

    def distance(self, velocity: NDArray) -> NDArray: ...

    def sample(self, unit: NDArray, margin: float) -> tuple[NDArray, NDArray]: ...

    def area(self, margin: float) -> float: ...


class Freedom(NamedTuple):
    """How a fit may change one track. Its free values are the first of the state."""

    tangent: NDArray  # (state, free): the change of the state with each
    prior: NDArray  # (free, free): a precision, about `centre`
    centre: NDArray
    settle: Callable[[NDArray], NDArray] = np.asarray  # puts a state that went along the tangent back on the model
    brightness: NDArray | float = 1.0  # in each exposure, over that at the epoch

    @classmethod
    def first(cls, free: int, size: int) -> "Freedom":
        return cls(np.eye(size, free), np.zeros((free, free)), np.zeros(free))


@dataclass(frozen=True)
class Space(ABC):
    """Its parts differ in their bends, and each has a lattice of velocities. The defaults are for straight lines."""

    parts: Sequence[Region]
    bends: NDArray
    misses: NDArray  # (part, value): the most, in px rms, by which a track's bend differs from its part's
    widest: float  # px: the largest tile over which bends hardly change

    def states(self, part: int, xy: NDArray, velocity: NDArray) -> NDArray:
        """Of a part's templates that start near `xy`, moved to start at 0."""
        return np.pad(velocity, ((0, 0), (2, 0)))

    def settled(self, states: NDArray) -> NDArray:
        """The states of the model that have the same free values."""
        return states

    def turns(self, part: int, state: NDArray) -> NDArray:
        """(turn, state): independent changes of the bend, each about as large as a part allows."""
        return np.zeros((0, len(state)))

    def freedom(self, state: NDArray) -> Freedom:
        return Freedom.first(4, len(state))

    def brightness(self, state: NDArray) -> NDArray | float:
        return 1.0

    @abstractmethod
    def outside(self, tracks: NDArray) -> NDArray:
        """Which refined tracks are beyond what was asked for, by more than their errors."""
