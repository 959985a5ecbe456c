"""What the commands print."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from astropy.table import Table

MOST_ROWS = 40


def as_columns(rows: Any, formats: dict[str, str]) -> str:
    cells = {
        name: ["-" if row[name] is None or row[name] != row[name] else format(row[name], spec) for row in rows]
        for name, spec in formats.items()
    }
    return "\n".join(Table(cells).pformat(max_lines=-1, max_width=-1))


def printable(text: str) -> str:
    """File names and header values stay text: they cannot send a terminal control codes."""
    return "".join(letter if letter.isprintable() or letter == "\n" else "?" for letter in text)


def as_json(accounts: list[dict[str, Any]]) -> str:
    return json.dumps(accounts, indent=2)


def exposures(accounts: list[dict[str, Any]]) -> str:
    rows = [{**row, "file": Path(row["file"]).name, "usable": "yes" if row["usable"] else "no"} for row in accounts]
    formats = {"file": "", "mjd_utc": ".6f", "exposure_s": "g", "ra": ".5f", "dec": ".5f", "fwhm": ".2f"}
    formats |= {"background": ".5g", "noise": ".4g", "flux_scale": ".3f", "zero_point": ".2f", "usable": ""}
    counts = Counter(note for row in rows for note in row["notes"])
    common = [note for note, count in counts.items() if count == len(rows) > 1]
    lines = [as_columns(rows, formats), "", *(f"Every file: {note}" for note in common)]
    for row in rows:
        if own := [note for note in row["notes"] if note not in common]:
            lines.append(f"{row['file']}: {'; '.join(own)}")
    return printable("\n".join(lines))


def cube(dataset: Any, path: str) -> str:
    listed = [row for row in dataset.attrs["exposures"] if row["kind"] == "science"]
    used = sum(row["usable"] for row in listed)
    return f"{path}: {used} of {len(listed)} exposures, on {dataset.sizes['x']} x {dataset.sizes['y']} pixels."


def plan(summary: dict[str, Any]) -> str:
    return "\n".join(
        [
            "Exposures   {exposures} over {span_h:.2f} h, FWHM {fwhm_px:.2f} px",
            "Threshold   S/N {threshold:.2f}; Gaussian noise gives {false_tracks_expected:.2g} tracks above it",
            f"Nulls       {summary['shuffles']} shuffles and an inversion, which may raise that threshold"
            if summary["shuffles"]
            else "Nulls       none",
            "Depth       about {limiting_flux:.4g} counts",
            "Bank        {templates:,} tracks, {velocity_step_px_h:.3g} px/h apart, up to {longest_track_px:.0f} px"
            + ", in {slices} slices of distance and radial velocity" * (summary["slices"] > 1),
            "Screen      a start every {start_stride_px} px, {segments} segments, S/N {screen_threshold:.2f}",
            "Mismatch    {mismatch:.0%} of the S/N on average, {worst_mismatch:.0%} at worst; refinement regains it",
            "Pruning     the screen drops at most {dismissal:.2%} of the tracks at the threshold",
            "Trials      the threshold costs {threshold_mag:.2f} mag, against S/N 3 on one known track",
            "Tasks       {screen_tasks:,}",
            f"Memory      {summary['memory_per_worker_bytes'] / 1e6:,.0f} MB per worker",
            f"Scratch     {summary['scratch_bytes'] / 1e6:,.0f} MB of disk",
            "Time        roughly {core_seconds:,.1f} core-seconds from the cube",
        ]
    ).format(**summary)


def candidates(table: Any, folder: str) -> str:
    accepted = Table(table[table["accepted"]]).as_array()
    formats = {"id": "d", "x": ".2f", "y": ".2f", "vx": ".2f", "vy": ".2f", "ra": ".5f", "dec": ".5f"}
    formats |= {"snr": ".1f", "flux": ".4g", "mag": ".2f", "level": "d"}
    if "distance" in table.colnames:
        formats = {name: spec for name, spec in formats.items() if name not in ("vx", "vy", "flux")}
        formats |= {"distance": ".4g", "distance_low": ".4g", "distance_high": ".4g", "delta": ".4g", "inc": ".1f"}
    formats |= {"known": ""} if "known" in table.colnames else {}
    lines = [as_columns(accepted[:MOST_ROWS], formats)] if len(accepted) else []
    if len(accepted) > MOST_ROWS:
        lines.append(f"... and {len(accepted) - MOST_ROWS} more")
    lines.append(
        f"{len(accepted)} accepted above S/N {table.meta['threshold']:.2f}, and {len(table) - len(accepted)} "
        f"flagged: {folder.rstrip('/')}/candidates.ecsv"
    )
    return printable("\n".join([*lines[:-1], *_nulls(table.meta["nulls"]), *table.meta["notes"], lines[-1]]))


def _nulls(nulls: dict[str, Any] | None) -> list[str]:
    if nulls is None:
        return []
    kinds = ", ".join(f"{count} {kind}" for kind, count in Counter(run["kind"] for run in nulls["runs"]).items())
    highest = max(run["highest"] or 0 for run in nulls["runs"])
    line = f"Nulls: {kinds}. " + (f"Their highest track has S/N {highest:.2f}." if highest else "They gave no track.")
    if nulls["extrapolated"] and nulls["gaussian_threshold"]:
        line += " The threshold is an extrapolation of their tail."
    return [f"{line} Alone, they bound the chance of a false alarm at {nulls['certified_false_alarm']:.2f}."]


def observations(table: Any, path: str) -> str:
    written = [f"{len(table)} observations of {len(set(table['trkSub']))} candidates: {path}"] if len(table) else []
    return printable("\n".join([*table.meta["notes"], *written]))


def completeness(grid: Any, folder: str) -> str:
    about = grid.attrs
    fits = [row for row in about["curves"] if row["form"] == "logistic"]
    by = about.get("fitted_by", "rate")
    label, half = f"{by} ({about[f'{by}_unit']})", "m50" if about["axis"] == "mag" else "flux50"
    formats = {label: "", "n": "d", "plateau": ".3f", "plateau_err": ".3f"}
    formats |= {half: ".3f" if half == "m50" else ".4g", f"{half}_err": ".2g", "width": ".3f", "width_err": ".3f"}
    rows = [
        {**row, label: "all" if row["all_rates"] else f"{row[f'{by}_low']:.4g} to {row[f'{by}_high']:.4g}"}
        for row in fits
    ]
    lost = ", ".join(f"{count} at {stage}" for stage, count in about["lost_at"].items())
    lines = [as_columns(rows, formats), *([f"No fit: {fits[-1]['note']}."] if fits[-1]["note"] else [])]
    lines.append(
        f"Recovered {int(grid.n_recovered.sum())} of {int(grid.n_injected.sum())} fakes, with a threshold of "
        f"{about['threshold']:.2f}, in {about['passes']} {'pass' if about['passes'] == 1 else 'passes'}."
        + (f" Lost {lost}." if lost else "")
    )
    folder = folder.rstrip("/")
    return "\n".join(
        [*lines, *about["notes"], f"Grid:    {folder}/completeness.zarr", f"Picture: {folder}/completeness.png"]
    )


def fields(table: Any) -> str:
    rows = [{"field": name, **status} for name, status in table.meta["fields"].items()]
    formats = {"field": "", "state": "", "accepted": "d", "flagged": "d", "duplicates": "d", "threshold": ".2f"}
    accepted = int(table["accepted"].sum())
    return printable(
        f"{as_columns(rows, formats | {'seconds': '.1f'})}\n"
        f"{accepted} accepted, and {len(table) - accepted} flagged, in "
        f"{len(rows) - len(table.meta['failed'])} of {len(rows)} fields: {table.meta['output']}/candidates.ecsv"
        + (f"\nCompleteness: {table.meta['completeness']}" if table.meta["completeness"] else "")
    )


def failures(table: Any) -> str:
    failed = list(table.meta["failed"])
    named = ", ".join(failed[:5]) + (f" and {len(failed) - 5} more" if len(failed) > 5 else "")
    return printable(
        f"The table is incomplete: {named} failed. {table.meta['output']}/status.ecsv gives the causes. "
        "Running the same command again repeats only what failed."
    )


def demo(table: Any, folder: str) -> str:
    formats = {"x": ".1f", "y": ".1f", "vx": ".2f", "vy": ".2f", "snr_per_frame": ".1f"}
    formats |= {"found_x": ".1f", "found_y": ".1f", "found_vx": ".2f", "found_vy": ".2f", "found_snr": ".1f"}
    found = int(np.isfinite(table["found_snr"]).sum())
    return (
        f"{as_columns(table, formats)}\nFound {found} of the {len(table)} planted movers, and accepted "
        f"{table.meta['others']} other tracks.\nPicture: {Path(folder) / 'demo.png'}\n"
        f"Table:   {Path(folder) / 'run' / 'candidates.ecsv'}"
    )
