"""Write a search's result: its bundles, the tables that go with them, their hashes, and the candidates."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from astropy.table import QTable, Table

from xstack.candidates.orbit_table import as_orbits
from xstack.candidates.table import as_ecsv, described, write_table
from xstack.evidence.bundle import BUNDLES, EXPOSURES, MANIFEST, ORBITS, SCORES, SUMMARY, bundle_name, plain, sha256
from xstack.evidence.gather import Shared, gather
from xstack.evidence.judge import Comparison
from xstack.evidence.nulls import kind_of
from xstack.evidence.results import Result
from xstack.evidence.thirds import GROUPS, LEAST_SHARE, views_of
from xstack.jobs import Job
from xstack.known.catalogue import KNOWN
from xstack.paths import Location, files_under, is_file, reaching, remove, write_whole

SCORE_COLUMNS = {
    "run": (None, "0 for the real search, then the nulls in the order of the table's metadata"),
    "kind": (None, "real, shuffled, inverted or reversed"),
    "snr": (None, "S/N of a track that passed the vetting"),
    **dict.fromkeys(("x", "y", "vx", "vy"), (None, "the track, as for a candidate, at its own run's epoch")),
    **{f"snr_{k}": (None, "S/N in one third; NaN if it fails the gate") for k in range(GROUPS)},
    **{f"stratum_{k}": (None, "the conditions of that third") for k in range(GROUPS)},
}
SEARCH_KEYS = ("settings", "threshold", "versions", "inputs", "reference_file", "zero_point")  # in every bundle
_SUMMARY_KEYS = (*SEARCH_KEYS, "nulls", "levels", "notes", "set_aside")
_OURS = re.compile("|".join([r"\d{6,}\.npz", *map(re.escape, (MANIFEST, SCORES, EXPOSURES, SUMMARY, ORBITS))]))


def _scores(comparison: Comparison, job: Job) -> QTable:
    tracks = comparison.tracks[comparison.vetted]
    tracks, stack = tracks[np.lexsort((-tracks["snr"], tracks["run"]))], job.stack
    views = views_of(tracks, stack)
    values = {
        "run": np.searchsorted(np.flatnonzero(comparison.worth), tracks["run"]),
        "kind": np.array([kind_of(run) for run in tracks["run"]], str),
        "snr": tracks["snr"],
        **dict(zip(("x", "y", "vx", "vy"), (tracks["state"][:, :4] + np.pad(stack.origin, (0, 2))).T, strict=True)),
    }
    for k, score in enumerate(np.where(views["quality"] >= LEAST_SHARE, views["score"], np.nan).T):
        values[f"snr_{k}"], values[f"stratum_{k}"] = score, views["stratum"][:, k]
    return described(values, SCORE_COLUMNS)


def _exposures(job: Job) -> QTable:
    names = ["file", "mjd_utc", "exposure_s", "fwhm", "noise", "background", "flux_scale"]
    small = job.cube[[*names, "footprint"]].compute(scheduler="synchronous")
    table = QTable({name: np.array(small[name].values.tolist()) for name in names})
    notes = {row["file"]: "; ".join(row["notes"]) for row in job.cube.attrs.get("exposures", [])}
    table["share"] = np.bincount(job.stack.layers, job.stack.share, len(table))
    table["usable"], table["notes"] = table["share"] > 0, [notes.get(file, "") for file in table["file"]]
    table.add_columns(list(small.footprint.values.T), names=["y0", "y1", "x0", "x1"])
    return table


def rows_of(table: QTable) -> list[dict[str, Any]]:
    """As JSON can hold them."""
    return [plain(dict(zip(table.colnames, row, strict=True))) for row in Table(table).as_array().tolist()]


def _files(result: Result, job: Job, gather: Callable) -> Iterator[tuple[str, bytes]]:
    if result.comparison is not None:
        yield SCORES, as_ecsv(_scores(result.comparison, job))
    yield SUMMARY, json.dumps(plain({name: result.table.meta[name] for name in _SUMMARY_KEYS}), indent=1).encode()
    if "orbit_x" in result.table.colnames:
        yield ORBITS, as_ecsv(as_orbits(result.table))
    yield EXPOSURES, as_ecsv(_exposures(job))
    views, attrs = views_of(result.tracks, job.stack), job.cube.attrs
    own = [
        {
            "candidate": row,
            "views": [
                {
                    "group": k,
                    "snr": views["score"][at, k],
                    "stratum": views["stratum"][at, k],
                    "p": result.view_p[at, k],
                }
                for k in range(GROUPS)
            ],
        }
        for at, row in enumerate(rows_of(result.table))
    ]
    bands = sorted({row["band"] for row in attrs.get("exposures", []) if row["usable"] and row.get("band")})
    about = {name: result.table.meta[name] for name in SEARCH_KEYS}
    about.update(wcs=job.wcs, site=job.asked.reading.site or attrs.get("site"), bands=bands, fwhm=job.stack.fwhm)
    shared = Shared(result.model, result.space, plain(about), min(job.runner.sizes.memory_bytes / 20, 1e7))
    for row, content in gather(shared, result.tracks, own, job.runner):
        yield bundle_name(row + 1), content


def _replace(folder: Location, drafts: Location, names: list[str], digest: str, known: QTable | None) -> None:
    """Ids are ranks, so what was derived from other candidates must not stand beside these."""
    with suppress(FileNotFoundError), reaching(folder):
        old = sha256((folder / BUNDLES / MANIFEST).read_bytes())
        if old != digest and is_file(verdicts := folder / "verdicts.csv"):
            folder.fs.mv(verdicts.path, (folder / f"review-of-{old[:8]}.csv").path)
    remove(folder / "report.html")
    if known is not None:
        write_whole(folder / KNOWN, as_ecsv(known))
    elif is_file(folder / KNOWN) and b"xstack_known" in (folder / KNOWN).read_bytes():
        remove(folder / KNOWN)
    for name in files_under(folder / BUNDLES):
        if _OURS.fullmatch(name.removeprefix(f"{(folder / BUNDLES).path}/")):
            folder.fs.rm_file(name)
    (folder / BUNDLES).mkdir(exist_ok=True)
    for name in names:
        folder.fs.mv((drafts / name).path, (folder / BUNDLES / name).path)


def write_result(result: Result, job: Job, gather: Callable = gather) -> None:
    """Also puts the hash of the list of hashes, which pins all the evidence, in the table's metadata."""
    folder, drafts, hashes = job.work.root.parent, job.work.folder / BUNDLES, {}
    with job.unchanged_cube(), job.runner.recording(None):
        for name, content in _files(result, job, gather):
            write_whole(drafts / name, content)
            hashes[name] = sha256(content)
    manifest = "".join(f"{digest}  {name}\n" for name, digest in sorted(hashes.items())).encode()
    write_whole(drafts / MANIFEST, manifest)
    result.table.meta["evidence"] = digest = sha256(manifest)
    job.work.require_owner()
    beside = partial(_replace, folder, drafts, [*hashes, MANIFEST], digest, getattr(result.table, "known", None))
    write_table(result.table, folder, job.work.folder, beside)
