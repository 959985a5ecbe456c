"""Known orbits, from Sorcha's tables and from MPCORB."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from astropy.table import Table
from numpy.typing import NDArray

from xstack.dynamics import kepler, planets
from xstack.dynamics.mpcorb import read_mpcorb
from xstack.dynamics.rows import covered_times, refuse
from xstack.errors import InputError
from xstack.paths import Name, locate
from xstack.tables import Column, Rows, content_of, read_rows

_ANGLES = ("inc", "node", "argPeri")
_NEEDS = {
    "KEP": ("a", "e", *_ANGLES, "ma"),
    "COM": ("q", "e", *_ANGLES, "t_p_MJD_TDB"),
    "CART": ("x", "y", "z", "xdot", "ydot", "zdot"),
}
_FORMATS = (*_NEEDS, *(f"B{name}" for name in _NEEDS))
_FARTHEST_AU, _FASTEST_AU_DAY = 1e6, 1.0
COLUMNS = (
    Column("ObjID", text=True, required=True),
    Column("FORMAT", text=True, required=True),
    Column("epochMJD_TDB", unit="d", required=True),
    Column("t_p_MJD_TDB", unit="d"),
    *(Column(name, unit="AU") for name in ("a", "q", "x", "y", "z")),
    *(Column(name, unit="AU/d") for name in ("xdot", "ydot", "zdot")),
    Column("e"),
    Column("inc", ("i",), unit="deg", limits=(0, 180)),
    *(Column(name, unit="deg") for name in ("node", "argPeri", "ma")),
    Column("H", unit="mag"),
    Column("G", ("GS",), limits=(-1, 2)),
)


@dataclass(frozen=True, eq=False)
class KnownOrbits:
    """Heliocentric ICRF states (n, 6), in au and au/day, each at its epoch. `h` and `g` are NaN where not given."""

    ids: NDArray
    states: NDArray
    epoch_tdb: NDArray
    h: NDArray
    g: NDArray

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, chosen: Any) -> "KnownOrbits":
        """Those that an index, a slice, indices or a mask choose."""
        chosen = [chosen] if isinstance(chosen, int | np.integer) else chosen
        return KnownOrbits(*(values[chosen] for values in vars(self).values()))


def _rows(source: Any) -> Rows:
    if not isinstance(source, Name):
        return read_rows(source if isinstance(source, Table) else Table.from_pandas(source), COLUMNS)
    path = locate(source)
    return read_mpcorb(str(path), content_of(path), COLUMNS) or read_rows(path, COLUMNS)


def _ids(rows: Rows) -> NDArray:
    ids = rows["ObjID"]
    refuse(rows, ids == "", "no value for ObjID.")
    if len(set(names := ids.tolist())) < len(names):
        first: dict[str, int] = {}
        earlier = np.array([first.setdefault(name, place) for name, place in zip(names, rows.places, strict=True)])
        refuse(rows, earlier != rows.places, f"{{}} is also on {rows.counted_in} {{}}. Keep one.", ids, earlier)
    return ids


def _ecliptic_states(rows: Rows, form: str, chosen: NDArray, epochs: NDArray) -> NDArray:
    """Of the chosen rows, which have one format."""
    kind = form.removeprefix("B")
    values = [rows[name] for name in _NEEDS[kind]]
    for name, value in zip(_NEEDS[kind], values, strict=True):
        refuse(rows, chosen & np.isnan(value), f"no value for {name}, which {form} needs.")
    if kind == "CART":
        return np.column_stack(values)[chosen]
    size, e, *_, when = values
    gm = kepler.GM_SUN if form == kind else planets.GM.sum()
    refuse(rows, chosen & (e < 0), "e is {}, and cannot be negative.", e)
    if kind == "KEP":
        cause = "no orbit has a = {} and e = {}. An ellipse has a > 0 and e < 1, a hyperbola a < 0 and e > 1"
        refuse(rows, chosen & (size * (1 - e) <= 0), f"{cause}, and a parabola needs the format COM.", size, e)
        return kepler.from_keplerian(*np.array(values)[:, chosen], gm=gm)  # type: ignore[misc]
    refuse(rows, chosen & (size <= 0), "q is {}, and must be positive.", size)
    refuse(rows, chosen & (when > 2.4e6) & (when < 2.5e6), "t_p_MJD_TDB is a Julian Date. Subtract 2400000.5.")
    return kepler.from_cometary(*np.array([*values[:5], epochs - when])[:, chosen], gm=gm)  # type: ignore[misc]


@np.errstate(all="ignore")  # Absurd numbers overflow, and are then refused.
def _states(rows: Rows, epochs: NDArray) -> NDArray:
    forms, states = np.strings.upper(rows["FORMAT"]), np.full((len(rows), 6), np.nan)
    rows_of = {form: forms == form for form in _FORMATS}
    refuse(rows, ~np.any(list(rows_of.values()), 0), f"FORMAT is {{!r}}, not one of {', '.join(_FORMATS)}.", forms)
    for form, chosen in rows_of.items():
        if chosen.any():
            found = kepler.from_ecliptic(_ecliptic_states(rows, form, chosen, epochs))
            states[chosen] = found if form in _NEEDS else planets.from_barycentric(found, epochs[chosen])
    r, speed = np.linalg.norm(states.reshape(-1, 2, 3), axis=2).T
    refuse(rows, r < planets.RADIUS[planets.SUN], "the object is inside the Sun at its epoch.")
    refuse(rows, ~(r < _FARTHEST_AU), "the object is {:.3g} au from the Sun. Give lengths in au.", r)
    refuse(rows, ~(speed < _FASTEST_AU_DAY), "the object moves at {:.3g} au/day. Give velocities in au/day.", speed)
    return states


def read_orbits(source: Name | Table | KnownOrbits) -> KnownOrbits:
    """Read a file or URL in one of Sorcha's formats or as MPCORB, an astropy table, or a DataFrame."""
    if isinstance(source, KnownOrbits):
        return source
    if not len(rows := _rows(source)):
        raise InputError(f"{rows.source} has no orbits.")
    epochs = covered_times(rows, "epochMJD_TDB")
    return KnownOrbits(_ids(rows), _states(rows, epochs), epochs, rows["H"], rows["G"])
