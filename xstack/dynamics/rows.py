"""Checks on the rows of a table of orbits or of times."""

import numpy as np
from numpy.typing import NDArray

from xstack.dynamics.planets import COVERAGE, covered
from xstack.errors import InputError
from xstack.tables import Rows


def refuse(rows: Rows, faulty: NDArray, cause: str, *values: NDArray) -> None:
    """Stop at the first faulty row. Its `values` fill the braces in `cause`."""
    for index in np.flatnonzero(faulty)[:1]:
        raise InputError(f"{rows.where(index)}: {cause.format(*(value[index] for value in values))}")


def covered_times(rows: Rows, name: str) -> NDArray:
    mjd = rows[name]
    refuse(rows, np.isnan(mjd), f"no value for {name}.")
    refuse(rows, (mjd > 2.4e6) & (mjd < 2.5e6), f"{name} is {{}}, which is a Julian Date. Subtract 2400000.5.", mjd)
    refuse(rows, ~covered(mjd), f"{name} is {{}}, outside {COVERAGE}.", mjd)
    return mjd
