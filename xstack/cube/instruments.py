"""What some instruments' headers mean but do not say."""

import re
from typing import Any

from astropy.io.fits import Header

# A row holds where its keyword is present and matches the pattern, and the first row with a fact gives it.
#   scale        the time scale, if no card states one
#   part         the part of the exposure that DATE-OBS and its like stand for
#   per_coadd    the exposure time is that of one of the COADDS
#   zero_points  keywords, each with whether it is for one count a second
#   bands        keywords that together name the filter
#   gains        keywords that hold electrons per count
_TABLE: tuple[tuple[str, str, dict[str, Any]], ...] = (
    ("TELESCOP", "^(NEO)?WISE", {"part": "middle"}),
    ("TELESCOP", "^JWST", {"bands": ("FILTER", "PUPIL")}),
    ("TELESCOP", "^HST", {"gains": ("ATODGAIN",)}),  # CCDGAIN is the gain that was commanded.
    ("INSTRUME", "^(NIRI|GNIRS)$", {"per_coadd": True}),
    ("INSTRUME", "ZWO|ASI ?[0-9]|QHY|Seestar|Player ?One|Toup|Altair|SVBONY|DWARF", {"gains": ("EGAINSAV", "EGAIN")}),
    ("FPA.ZP", "", {"scale": "TAI", "zero_points": {"FPA.ZP": True}, "bands": ("FPA.FILTER",)}),  # Pan-STARRS
    ("MAGZERO_RMS", "", {"zero_points": {"FLUXMAG0": False, "MAGZERO": True}}),  # the Rubin pipelines
)


def known(header: Header, fact: str, default: Any = None) -> Any:
    """What the table says of the instrument that wrote a header."""
    for key, pattern, facts in _TABLE:
        if fact in facts and key in header and re.search(pattern, str(header[key]).strip(), re.IGNORECASE):
            return facts[fact]
    return default
