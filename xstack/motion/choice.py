"""The motion that a command line or a recipe asks for."""

from typing import Any

import astropy.units as u

from xstack.errors import InputError
from xstack.motion.linear import Linear
from xstack.motion.orbits import Orbits

Motion = Linear | Orbits
LINE_OPTIONS, ORBIT_OPTIONS = ("rate", "rate_unit", "angle"), ("distance", "inclination", "nearest")


def take_motion(options: dict[str, Any]) -> Motion:
    """Removes its own options."""
    line, orbit = (
        {name: options.pop(name) for name in names if name in options} for names in (LINE_OPTIONS, ORBIT_OPTIONS)
    )
    if line and orbit:
        first, second = (next(iter(each)).replace("_", "-") for each in (line, orbit))
        raise InputError(f"--{first} is for straight lines and --{second} for orbits. Give one kind of motion.")
    if "distance" in orbit:
        return Orbits(**orbit)
    if "rate" not in line:
        raise InputError("The motion is required: --rate LO:HI for straight lines, or --distance LO:HI for orbits.")
    return Linear(line["rate"] * u.Unit(line.get("rate_unit", "arcsec/h")), line.get("angle"))
