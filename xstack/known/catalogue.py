"""The orbits that a job was given."""

from dataclasses import dataclass
from typing import Any

import xxhash

from xstack.dynamics.orbits import KnownOrbits, read_orbits
from xstack.errors import InputError
from xstack.paths import Location, Name, resolve

KNOWN = "known.ecsv"


@dataclass(frozen=True)
class Catalogue:
    orbits: KnownOrbits
    radius: float | None  # arcsec
    about: dict[str, Any]  # Its checksum is of the values, so that a file that changed is another job.

    @classmethod
    def read(cls, source: Any, radius: float | None) -> "Catalogue":
        orbits = read_orbits(source)
        digest = xxhash.xxh3_128("\n".join(orbits.ids.tolist()).encode(errors="backslashreplace"))
        for values in (orbits.states, orbits.epoch_tdb, orbits.h, orbits.g):
            digest.update(values.tobytes())
        name = str(source) if isinstance(source, Name) else "a table"
        return cls(orbits, radius, {"orbits": name, "orbits_checksum": digest.hexdigest(), "radius": radius})

    def require_apart_from(self, folder: Location) -> None:
        if str(resolve(self.about["orbits"])) == str(folder / KNOWN):
            raise InputError(f"{folder / KNOWN} holds the orbits, and is the name of a result. Rename it.")
