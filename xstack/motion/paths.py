"""Where a track is in each exposure.

A track's state is (x, y, vx, vy), its best straight line about the epoch, and then any number of further values,
each of which adds its own bend. A stack's `bends` are (exposure, offset or its rate, (x, y), value). Straight lines
have none, and everything that handles pixels is the same for both.
"""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class Course(Protocol):
    @property
    def hours(self) -> NDArray: ...

    @property
    def bends(self) -> NDArray: ...


def no_bends(exposures: int) -> NDArray:
    return np.zeros((exposures, 2, 2, 0))


def state_size(course: Course) -> int:
    return 4 + course.bends.shape[-1]


def bent(state: NDArray, course: Course, kind: int = 0) -> NDArray:
    """(..., exposure, (x, y)): how far tracks are from their lines, or with `kind` 1 how fast that changes."""
    return np.tensordot(state[..., 4:], course.bends[:, kind], (-1, -1))


def positions(state: NDArray, course: Course) -> NDArray:
    """(..., exposure, (x, y)) for tracks (..., state)."""
    line = state[..., None, :2] + state[..., None, 2:4] * course.hours[:, None]
    return line + bent(state, course) if state.shape[-1] > 4 else line


def velocities(state: NDArray, course: Course) -> NDArray:
    """Likewise, in px/h."""
    return state[..., None, 2:4] + bent(state, course, 1)


def speed(state: NDArray) -> NDArray:
    """Of the line."""
    return np.hypot(state[..., 2], state[..., 3])


def basis(course: Course) -> NDArray:
    """(exposure, (x, y), state): the matrices that give `positions`."""
    return np.moveaxis(positions(np.eye(state_size(course)), course), 0, -1)
