"""Check a run's evidence against its hashes, and its table against its evidence."""

import io
import json
from collections.abc import Iterator

import numpy as np
from pyarrow import parquet

from xstack.candidates.table import PARQUET, RESULT
from xstack.errors import InputError
from xstack.evidence.bundle import BUNDLES, EXPOSURES, ORBITS, SCORES, SUMMARY, Bundle, bundle_name, plain
from xstack.evidence.files import rows_of
from xstack.evidence.stored import Run, open_run
from xstack.paths import Name, is_file

_MOST_NAMED = 10
_TOLERANCE = 1e-4  # The pairs were summed in single precision.


def _row_faults(run: Run, index: int, row: dict, bundle: Bundle) -> Iterator[str]:
    source, name = run.source(index)
    path, recorded = source.folder / BUNDLES / name, bundle.about["candidate"]
    changed = [key for key in recorded if key != "id" and row.get(key, "missing") != recorded[key]]
    if changed:
        yield f"Candidate {row['id']} in {run.folder / RESULT} differs from {path} in {', '.join(changed)}."
    if not np.isclose(bundle.snr, recorded["snr"], _TOLERANCE, _TOLERANCE):
        yield f"{path} gives S/N {bundle.snr:.4f}, and not the {recorded['snr']:.4f} that it states."


def _search_faults(search: Run) -> Iterator[str]:
    """In what a search's bundles share."""
    try:
        *_, summary = map(search.read, (SCORES, EXPOSURES, ORBITS, SUMMARY))
    except InputError as error:
        yield str(error)
        return
    recorded, meta = json.loads(summary or "{}"), plain(search.candidates.meta)
    if changed := [key for key in recorded if meta.get(key) != recorded[key]] if summary else ["evidence"]:
        yield f"The metadata of {search.folder / RESULT} have changed in {', '.join(changed)}."
    listed = {SCORES, EXPOSURES, ORBITS, SUMMARY, *map(bundle_name, search.candidates["id"])}
    yield from (f"{search.folder / RESULT} has lost the row of {name}." for name in search.hashes if name not in listed)


def _table_faults(run: Run) -> Iterator[str]:
    for name, status in run.candidates.meta.get("fields", {}).items():
        if (run.candidates["field"] == name).sum() != status["accepted"] + status["flagged"] - status["duplicates"]:
            yield f"{run.folder / RESULT} has lost or gained a row of the field {name}."
    if is_file(path := run.folder / PARQUET):
        try:
            same = plain(parquet.read_table(io.BytesIO(path.read_bytes())).to_pylist()) == rows_of(run.candidates)
        except (OSError, ValueError):
            same = False
        yield from () if same else [f"{path} differs from {RESULT}."]


def _faults(run: Run) -> Iterator[str]:
    for search in run.fields.values() if "fields" in run.candidates.meta else [run]:
        yield from _search_faults(search)
    for index, row in enumerate(rows_of(run.candidates)):
        try:
            bundle = run.bundle(index)
        except InputError as error:
            yield str(error)
        else:
            yield from _row_faults(run, index, row, bundle) if bundle else [f"Candidate {row['id']} has no bundle."]
    yield from _table_faults(run)


def verify(run: Name) -> dict[str, str]:
    """Check every hash in a search's folder, and recompute each candidate's S/N from its bundle.

    Returns each candidate's hash, by id. Raises `InputError`, naming the files, if anything has changed.
    """
    opened = open_run(run)
    if opened.candidates.meta.get("format") == 1:
        raise InputError(
            f"{opened.folder} is from before xstack 0.3, and has no bundles. Search again with --overwrite."
        )
    if faults := list(dict.fromkeys(_faults(opened))):
        more = f"\n... and {len(faults) - _MOST_NAMED} more." if len(faults) > _MOST_NAMED else ""
        raise InputError("\n".join(faults[:_MOST_NAMED]) + more)
    return {str(number): opened.digest(index) for index, number in enumerate(opened.candidates["id"])}
