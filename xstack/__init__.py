"""Find moving sources too faint for any one exposure."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from xstack.errors import InputError
from xstack.version import __version__

if TYPE_CHECKING:
    from xstack.api import info, ingest, likelihood_images, plan, search
    from xstack.cube.store import open_cube
    from xstack.dynamics.ephemeris import ephemeris
    from xstack.evidence import ecad
    from xstack.evidence.verify import verify
    from xstack.injection.grid import add_grids, collapse
    from xstack.injection.run import completeness
    from xstack.known.run import stack
    from xstack.motion.linear import Linear
    from xstack.motion.orbits import Orbits
    from xstack.present.ades import ades
    from xstack.present.demo import demo
    from xstack.present.page import report
    from xstack.recipes.run import run

__all__ = [
    "InputError",
    "Linear",
    "Orbits",
    "__version__",
    "add_grids",
    "ades",
    "collapse",
    "completeness",
    "demo",
    "ecad",
    "ephemeris",
    "info",
    "ingest",
    "likelihood_images",
    "open_cube",
    "plan",
    "report",
    "run",
    "search",
    "stack",
    "verify",
]
_HOMES = {
    "Linear": "motion.linear",
    "Orbits": "motion.orbits",
    "demo": "present.demo",
    "ephemeris": "dynamics.ephemeris",
    "open_cube": "cube.store",
    "run": "recipes.run",
    "stack": "known.run",
    "verify": "evidence.verify",
    "ades": "present.ades",
    "report": "present.page",
    "completeness": "injection.run",
    "add_grids": "injection.grid",
    "collapse": "injection.grid",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `import xstack` and `xstack --help` are quick."""
    if name not in __all__:
        raise AttributeError(f"module 'xstack' has no attribute {name!r}")
    if name == "ecad":
        return import_module("xstack.evidence.ecad")
    return getattr(import_module(f"xstack.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return __all__
