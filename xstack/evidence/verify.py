"""Check a run's evidence against its hashes, and its table against its evidence."""

from collections.abc import Iterator

import numpy as np

from xstack.candidates.table import RESULT
from xstack.errors import InputError
from xstack.evidence.bundle import BUNDLES, EXPOSURES, SCORES, Bundle, bundle_name, plain
from xstack.evidence.files import SEARCH_KEYS, rows_of
from xstack.evidence.stored import Run, open_run
from xstack.paths import Name

_MOST_NAMED = 10
_TOLERANCE = 1e-4  # The pairs were summed in single precision.


def _row_faults(run: Run, index: int, row: dict, bundle: Bundle) -> Iterator[str]:
    source, name = run.source(index)
    path, recorded = source.folder / BUNDLES / name, bundle.about["candidate"]
    changed = [key for key in recorded if key != "id" and row.get(key, "missing") != recorded[key]]
    changed += [key for key in SEARCH_KEYS if plain(source.candidates.meta.get(key)) != bundle.about[key]]
    if changed:
        yield f"Candidate {row['id']} in {run.folder / RESULT} differs from {path} in {', '.join(changed)}."
    if not np.isclose(bundle.snr, recorded["snr"], _TOLERANCE, _TOLERANCE):
        yield f"{path} gives S/N {bundle.snr:.4f}, and not the {recorded['snr']:.4f} that it states."


def _faults(run: Run) -> Iterator[str]:
    for search in run.fields.values() or [run]:
        for name in (SCORES, EXPOSURES):
            try:
                search.read(name)
            except InputError as error:
                yield str(error)
    for index, row in enumerate(rows_of(run.candidates)):
        try:
            bundle = run.bundle(index)
        except InputError as error:
            yield str(error)
        else:
            yield from _row_faults(run, index, row, bundle) if bundle else [f"Candidate {row['id']} has no bundle."]
    if not run.fields:
        listed = {SCORES, EXPOSURES, *map(bundle_name, run.candidates["id"])}
        yield from (f"{RESULT} has lost the row of {BUNDLES}/{name}." for name in run.hashes if name not in listed)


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
