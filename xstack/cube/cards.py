"""Values of header cards, however they were written."""

import math
from typing import Any

from astropy.io.fits import Header


def number(value: Any) -> float | None:
    """A header value as a finite number, even if it was written as a string."""
    try:
        result = float(value.upper().replace("D", "E") if isinstance(value, str) else value)
    except (TypeError, ValueError):
        return None
    return result if math.isfinite(result) and not isinstance(value, bool) else None


def card_text(header: Header, key: str) -> str:
    """A value as text, or "" if there is none."""
    value = header[key] if key in header else None  # noqa: SIM401 (`get` is slow to miss)
    return str(value).strip() if isinstance(value, str | int | float) else ""


def first_number(header: Header, *keys: str) -> float | None:
    """The first positive number among some keywords."""
    return next((value for key in keys if key in header and (value := number(header[key])) and value > 0), None)
