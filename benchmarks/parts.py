"""Run the parts of a benchmark that the command line names, or all of them."""

import sys
import tempfile
from pathlib import Path


def run_parts(*parts):
    """Each part takes an empty folder, and returns whether it met its target."""
    named, met = {part.__name__: part for part in parts}, []
    for name in sys.argv[1:] or named:
        with tempfile.TemporaryDirectory(prefix="xstack-bench-") as scratch:
            met.append(named[name](Path(scratch)))
    sys.exit(0 if all(met) else "A target was missed.")
