"""The manual says what the code declares."""

import re
from pathlib import Path

import pytest

from xstack.candidates.table import COLUMNS
from xstack.candidates.vet import MEANINGS, Flag
from xstack.cube.schema import VARIABLES
from xstack.injection import curves, grid, table

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_formats_page_has_every_column_flag_and_variable():
    rows = [
        *(
            f"| `{name}` | {unit or ''} | {meaning} |"
            for name, (unit, meaning) in [*COLUMNS.items(), *table.COLUMNS.items(), *curves.COLUMNS.items()]
            if name in COLUMNS or not re.search("^found_|_err$", name)
        ),
        *(f"| `{name}` | {meaning} |" for name, meaning in grid.MEANINGS.items()),
        *(f"| `{flag.name.lower()}` | {MEANINGS[flag]} |" for flag in Flag),
        *(f"| `{name}` | {', '.join(v.dims)} | {v.dtype} | {v.unit} | {v.meaning} |" for name, v in VARIABLES.items()),
    ]
    assert set(rows) - set((ROOT / "docs" / "formats.md").read_text().splitlines()) == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
