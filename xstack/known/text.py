"""What the commands print of known objects."""

from typing import Any

from astropy.table import Table

from xstack.known.catalogue import KNOWN
from xstack.present.text import MOST_ROWS, as_columns, printable


def _rows(table: Any, formats: dict[str, str]) -> list[str]:
    more = [f"... and {len(table) - MOST_ROWS} more"] * (len(table) > MOST_ROWS)
    return [as_columns(Table(table[:MOST_ROWS]).as_array(), formats), *more] if len(table) else []


def stacks(table: Any, folder: str) -> str:
    formats = {"id": "d", "ObjID": "", "forced_snr": ".1f", "snr": ".1f", "offset_east": ".2f", "offset_north": ".2f"}
    formats |= {"predicted_mag": ".2f", "mag": ".2f", "mag_limit": ".2f", "n_exposures": "d", "flags": ""}
    summary = (
        f"{len(table)} of {table.meta['plan']['orbits']:,} orbits cross the exposures. {table['detected'].sum()} "
        f"detected, and {table['accepted'].sum()} accepted: {folder.rstrip('/')}/candidates.ecsv"
    )
    return printable("\n".join([*_rows(table, formats), summary]))


def missed(known: Any, folder: str) -> str:
    formats = {"ObjID": "", "x": ".1f", "y": ".1f", "predicted_mag": ".2f", "expected_snr": ".1f"}
    rows = _rows(known[known["missed"]], formats | {"forced_snr": ".1f", "snr": ".1f", "candidate": "d"})
    summary = (
        f"{len(known)} known objects are in the field. {(known['candidate'] > 0).sum()} match a candidate, and "
        f"{known['missed'].sum()} should have been seen and were not: {folder.rstrip('/')}/{KNOWN}"
    )
    return printable("\n".join([*(["Should have been seen:", *rows] if rows else []), summary]))
