"""The report: one HTML file that holds its data, styles and scripts, and needs no network."""

import base64
import hashlib
import html
import json
from dataclasses import dataclass
from importlib.resources import files
from string import Template

from xstack.evidence.bundle import plain
from xstack.evidence.stored import Run, open_run
from xstack.evidence.verdicts import reviewed
from xstack.paths import Location, Name, reaching, write_whole
from xstack.present.overview import overview
from xstack.present.rows import candidate_rows

REPORT = "report.html"
_SCRIPTS = ("charts.js", "stamps.js", "marks.js", "map.js", "detail.js", "overview.js", "review.js")


@dataclass(frozen=True)
class Report:
    """A report's path. A notebook shows the page itself."""

    path: Location

    def __fspath__(self) -> str:
        return str(self.path)

    __str__ = __fspath__

    def _repr_html_(self) -> str:
        with reaching(self.path):
            page = html.escape(self.path.read_text(encoding="utf-8"))
        return (
            '<iframe title="xstack report" sandbox="allow-scripts allow-downloads" '
            f'style="width: 100%; height: 920px; border: 1px solid #ccc" srcdoc="{page}"></iframe>'
        )


def _asset(name: str) -> str:
    return (files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _permit(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def render(run: Run, verdicts: Name | None = None) -> str:
    """The page. The run's own text is only in its JSON, from which the scripts make text nodes."""
    data = candidate_rows(run, reviewed(run, verdicts)) | overview(run)
    style, script = _asset("page.css"), "\n".join(['"use strict";', *map(_asset, _SCRIPTS)])
    return Template(_asset("page.html")).substitute(
        policy=f"default-src 'none'; img-src data:; style-src {_permit(style)}; script-src {_permit(script)}; "
        "base-uri 'none'; form-action 'none'",
        style=style,
        script=script,
        # Only "<" can end a script element, or begin a comment in one.
        data=json.dumps(plain(data), separators=(",", ":"), default=str).replace("<", "\\u003c"),
    )


def report(run: Name, *, verdicts: Name | None = None) -> Report:
    """Write `report.html` into the folder of a search or a recipe, replacing any that is there.

    It shows the verdicts in the file `verdicts`, or else those in the folder's `verdicts.csv`.
    """
    opened = open_run(run)
    write_whole(path := opened.folder / REPORT, render(opened, verdicts).encode())
    return Report(path)
