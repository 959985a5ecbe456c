"""The completeness step: a grid for each field, and their sum."""

import logging

import xarray as xr

from xstack.cube.store import stored_attrs
from xstack.errors import InputError
from xstack.injection.files import FAKES, GRID, RESULTS, write_grid, write_results
from xstack.injection.grid import add_grids
from xstack.injection.run import Measurement, measure
from xstack.jobs import open_job
from xstack.paths import Location, reaching, remove
from xstack.recipes.field import digest_of
from xstack.recipes.recipe import Field, Recipe
from xstack.tasks import Runner

log = logging.getLogger("xstack.recipes")


def _is_ours(folder: Location, recipe: Recipe) -> bool:
    return stored_attrs(folder / GRID).get("recipe") == recipe.name


def claim_grid(folder: Location, recipe: Recipe, *, overwrite: bool) -> None:
    if stored_attrs(folder / GRID) and not (overwrite or _is_ours(folder, recipe)):
        raise InputError(
            f"{folder / GRID} was not made by {recipe.name}. Replace it with --overwrite, or choose another output."
        )


def _forget(folder: Location, recipe: Recipe, names: tuple[str, ...]) -> None:
    """A grid that the recipe no longer makes would pass for that of the new candidates."""
    for name in sorted(names, key=lambda name: name == GRID) if _is_ours(folder, recipe) else ():
        remove(folder / name)


def measure_field(field: Field, recipe: Recipe, runner: Runner, *, overwrite: bool) -> tuple[xr.Dataset | None, bool]:
    """The field's grid, if it has this step, and whether there was nothing to do."""
    folder = recipe.output / "fields" / field.name
    if field.injection is None:
        _forget(folder, recipe, RESULTS)
        return None, True
    claim_grid(folder, recipe, overwrite=overwrite)
    options = {name: value for name, value in field.options.items() if name not in ("known", "radius")}
    asked = Measurement.of(field.inputs, field.motion, options | field.injection)
    digest = digest_of(wanted := asked.signature())
    if stored_attrs(folder / GRID).get("digest") == digest and (folder / FAKES).exists():
        with reaching(path := folder / GRID):
            return xr.load_dataset(str(path), engine="zarr", storage_options=dict(path.storage_options) or None), True
    _forget(folder, recipe, RESULTS)
    with open_job(asked.search, folder, wanted, overwrite=True, runner=runner) as job:
        results = measure(job, asked)
        results.grid.attrs.update(recipe=recipe.name, digest=digest)
        write_results(results, job.work)
    return results.grid, False


def write_sum(grids: dict[str, xr.Dataset], recipe: Recipe, *, complete: bool) -> str | None:
    """Write the sum of the fields' grids, and return where. With a field missing there is none."""
    _forget(recipe.output, recipe, (GRID,))
    if not (grids and complete):
        return None
    try:
        total = add_grids(list(grids.values()))
    except InputError as error:
        log.warning("Each field has its completeness grid, but there is no sum. %s", error)
        return None
    write_grid(total.assign_attrs(recipe=recipe.name, fields=list(grids)), recipe.output / GRID)
    return str(recipe.output / GRID)
