"""What the report shows of a run as a whole."""

import base64
from collections import defaultdict
from typing import Any

import numpy as np
import xarray as xr
from astropy.table import QTable

from xstack.candidates.table import from_ecsv
from xstack.cube.store import stored_attrs
from xstack.evidence.stored import EXPOSURES, SCORES, Run
from xstack.injection.files import CURVES, FIGURE, GRID, of_one_search
from xstack.injection.grid import collapse
from xstack.paths import Location, is_file, reaching
from xstack.present.rows import records, rounded

_META = ("threshold", "settings", "versions", "plan", "reference_file", "set_aside", "nulls", "recipe", "fields")
_MOST_STEPS = 400


def _notes(run: Run) -> list[str]:
    meta, said_by = run.candidates.meta, defaultdict(list)
    for name, field in run.fields.items():
        for note in field.candidates.meta.get("notes", ()):
            said_by[note].append(name)
    return [
        *meta.get("notes", ()),
        *(
            f"Field {name} failed, and its candidates are missing: {why}"
            for name, why in meta.get("failed", {}).items()
        ),
        *(
            f"{', '.join(names) if len(names) < 4 else f'{len(names)} fields'}: {note}"
            for note, names in said_by.items()
        ),
    ]


def _score_counts(scores: QTable, nulls: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Tracks per search at or above each score. Null runs of one kind are added up."""
    runs, members = [{"kind": "real", "pooled": True, "searches": 1}, *nulls], defaultdict(list)
    for number, each in enumerate(runs):
        members[each["kind"], each["pooled"]].append(number)
    curves = []
    for (kind, pooled), numbers in members.items():
        snr = np.sort(np.asarray(scores["snr"], float)[np.isin(scores["run"], numbers)])[::-1]
        ranks = np.unique(np.rint(np.geomspace(1, len(snr), _MOST_STEPS)).astype(int)) if len(snr) else np.empty(0, int)
        count = ranks / sum(runs[number]["searches"] for number in numbers)
        curves.append({"kind": kind, "pooled": pooled, "snr": rounded(snr[ranks - 1]), "count": rounded(count)})
    return curves


def _completeness(folder: Location) -> dict[str, Any]:
    """A search has a figure and fits. A recipe has only the sum of its fields' grids."""
    found: dict[str, Any] = {}
    with reaching(folder):
        if is_file(folder / FIGURE):
            found["figure"] = base64.b64encode((folder / FIGURE).read_bytes()).decode()
        elif is_file((path := folder / GRID) / "zarr.json"):
            options = dict(path.storage_options) or None
            grid = collapse(xr.load_dataset(str(path), engine="zarr", storage_options=options))
            (axis,) = grid.completeness.dims
            shares = {name: grid[name].values for name in ("completeness", "lower", "upper")}
            found["grid"] = {"axis": axis, "at": grid[axis].values, **shares}
        if is_file(folder / CURVES):
            curves = from_ecsv((folder / CURVES).read_bytes())
            found |= {"fits": records(curves[curves["form"] == "logistic"]), "rate_unit": str(curves["rate_low"].unit)}
    return found


def _other_search(run: Run) -> list[str]:
    """A grid stays when its folder is searched again."""
    grid = stored_attrs(run.folder / GRID)
    if grid and not run.fields and not of_one_search(grid, run.candidates.meta):
        return ["The completeness shown is for other exposures or settings, so it is not that of these candidates."]
    return []


def overview(run: Run) -> dict[str, Any]:
    meta, scores, exposures = run.candidates.meta, run.table(SCORES), run.table(EXPOSURES)
    return {
        **{name: meta.get(name) for name in _META},
        "name": run.folder.name,
        "folder": str(run.folder),
        "notes": [*_notes(run), *_other_search(run)],
        "inputs": len(meta.get("inputs", ())),
        "spans_h": {name: field.candidates.meta["plan"]["span_h"] for name, field in run.fields.items()},
        "scores": _score_counts(scores, meta["nulls"]["runs"]) if scores is not None and meta.get("nulls") else [],
        "exposures": [] if exposures is None else records(exposures),
        "completeness": _completeness(run.folder),
    }
