"""One field through ingest and search, unless its folder already holds that result."""

import json
from functools import partial
from typing import Any

import xxhash
from astropy.table import QTable

from xstack.candidates.table import RESULT, read_table
from xstack.errors import InputError
from xstack.evidence.files import write_result
from xstack.evidence.results import search_job
from xstack.jobs import Search, open_job
from xstack.paths import Location, write_whole
from xstack.recipes.merge import coverage
from xstack.recipes.patches import trace_in_patches
from xstack.recipes.recipe import Field, Recipe
from xstack.tasks import Runner

STATUS, _MARK = "status.ecsv", "made-by.txt"


def digest_of(wanted: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(wanted, sort_keys=True).encode())


def claim(folder: Location, recipe: Recipe, leftovers: tuple[str, ...], *, overwrite: bool) -> QTable | None:
    """Mark a folder as the recipe's, and return the table that it left there. Others' results are in the way."""
    mark, name = folder / _MARK, recipe.name.encode(errors="surrogateescape")
    marked = mark.exists() and mark.read_bytes() == name
    try:
        table = read_table(folder)
    except (FileNotFoundError, ValueError):  # A damaged table of the recipe's own is made again.
        table = None
        ours = marked or not any((folder / each).exists() for each in (RESULT, "candidates.parquet", *leftovers))
    else:
        ours = table.meta.get("recipe") == recipe.name
    if not (ours or overwrite):
        raise InputError(
            f"{folder} holds results that {recipe.name} did not make. "
            "Replace them with --overwrite, or choose another output."
        )
    if not marked:
        write_whole(mark, name)
    return table if ours else None


def search_field(field: Field, recipe: Recipe, runner: Runner, *, overwrite: bool) -> tuple[QTable, bool]:
    """The field's table, and whether an earlier run made it."""
    asked, folder = Search.of(field.inputs, field.motion, field.options), recipe.output / "fields" / field.name
    wanted = {**asked.signature(), "patch": field.patch}
    digest = digest_of(wanted)
    # A cube that the user gave as input is never written to.
    leftovers = ("unfinished", *(("cube.zarr", "cube.zarr.unfinished") if isinstance(asked.found, list) else ()))
    earlier = claim(folder, recipe, leftovers, overwrite=overwrite)
    if earlier is not None and earlier.meta.get("digest") == digest:
        return earlier, True
    with open_job(asked, folder, wanted, overwrite=True, runner=runner) as job:
        result = search_job(job, partial(trace_in_patches, field.patch))
        result.table.meta.update(recipe=recipe.name, digest=digest, coverage=coverage(job.stack, job.wcs))
        write_result(result, job)
    return result.table, False
