"""What reviewers made of the candidates, and the outside evidence that they recorded."""

import re
from dataclasses import replace

import numpy as np
from astropy.table import QTable

from xstack.errors import InputError
from xstack.evidence.ecad import with_outside
from xstack.evidence.stored import Run
from xstack.paths import Location, Name, is_file, locate, reaching
from xstack.tables import Column, Rows, read_rows

VERDICTS = "verdicts.csv"
REVIEW_COLUMNS = {
    "verdict": "a reviewer's: real, false, unsure or empty",
    "note": "the reviewer's words",
    "followup": "a recorded follow-up observation",
    "confirmed": "a recorded confirmation by others",
}
_ID = Column("id", ("candidate", "candidate id", "number"), required=True)
_TEXTS = (
    Column("verdict", ("verdicts", "decision"), text=True, required=True),
    Column("note", ("notes", "comment", "comments"), text=True),
    Column("followup", ("followed up",), text=True),
    Column("confirmed", ("confirmation",), text=True),
    Column("bundle", text=True),
)
_WORDS = {
    "real": "real yes y true 1 accept accepted keep good ok",
    "false": "false no n 0 reject rejected bad bogus fake spurious junk noise artefact artifact",
    "unsure": "unsure maybe uncertain unclear doubtful ?",
    "": "- -- n/a na none unreviewed",
}
_MEANINGS = {"": "", **{word: verdict for verdict, words in _WORDS.items() for word in words.split()}}
_NO_EVIDENCE = re.compile(
    r"^\W*($|(n|na|n/a|nan|null|nil|0|false|maybe|unknown)\W*$|(no|non|none|not|nothing|never)\b)"
    r"|\b(pending|planned|requested|scheduled|awaiting|tbd|to ?do|failed|negative|unconfirmed)\b"
    r"|\bnot (yet|seen|found|\w+ed)\b",
    re.IGNORECASE,
)
_LOOKS_MEANT = re.compile(r"(?![.~]).*verdict.*\.(csv|tsv|txt|ecsv|xlsx?|ods|numbers)|verdicts?", re.IGNORECASE)
Review = dict[str, str]


def _strays(folder: Location) -> list[Location]:
    """A browser saves a second download as `verdicts (1).csv`."""
    with reaching(folder):
        meant = sorted((path for path in folder.iterdir() if _LOOKS_MEANT.fullmatch(path.name)), key=str)
        usual = (folder / VERDICTS).read_bytes() if is_file(folder / VERDICTS) else None
        return [path for path in meant if is_file(path) and path.read_bytes() != usual]


def _usual_file(run: Run) -> Location | None:
    for stray in _strays(run.folder):
        raise InputError(
            f"{stray} looks like verdicts, but only {VERDICTS} is read by itself. "
            f"Save the right one as {VERDICTS} and move the rest away, or name it with --verdicts."
        )
    return path if is_file(path := run.folder / VERDICTS) else None


def _require_not_reviewed_above(run: Run) -> None:
    """A recipe's verdicts go by its own ids, so they cannot be applied from one of its fields."""
    recipe = run.folder.parent.parent
    if run.folder.parent.name == "fields" and is_file(recipe / VERDICTS):
        raise InputError(
            f"{recipe / VERDICTS} has verdicts for the whole recipe, which would be ignored. "
            f"Name {recipe} as the run, or this field's own verdicts with --verdicts."
        )


def _rows(path: Location) -> Rows:
    # Only where ids are text does the reader refuse `#3,false`, which it would otherwise skip as a comment.
    read_rows(path, (replace(_ID, text=True), *_TEXTS))
    return read_rows(path, (_ID, *_TEXTS))


def _review(rows: Rows, line: int) -> Review:
    """The cells that are filled in, without the apostrophe that keeps a spreadsheet from running them."""
    review = {name: re.sub(r"^'(?=[-=+@])", "", rows[name][line]) for name in REVIEW_COLUMNS}
    if (verdict := _MEANINGS.get(review["verdict"].lower().rstrip(".!"))) is None:
        raise InputError(f"{rows.where(line)}: the verdict is {review['verdict'][:40]!r}. Write real, false or unsure.")
    return {name: text for name, text in (review | {"verdict": verdict}).items() if text}


def _read(path: Location, run: Run) -> dict[int, Review]:
    """By id."""
    rows, indices = _rows(path), {int(number): index for index, number in enumerate(run.candidates["id"])}
    reviews: dict[int, Review] = {}
    for line, number in enumerate(rows["id"].tolist()):
        where, review, bundle = rows.where(line), _review(rows, line), rows["bundle"][line].lower()
        if np.isnan(number):
            raise InputError(f"{where}: the id is missing. Give the candidate's, or delete the row.")
        if number not in indices:
            raise InputError(f"{where}: {run.folder} has no candidate {number:g}. Are these another run's verdicts?")
        if not run.digest(indices[number]).startswith(bundle.removeprefix("sha256:")):
            raise InputError(
                f"{where}: this verdict is for another run, as candidate {number:g} of {run.folder} has another "
                "bundle. Move the file away, and review this run's own report."
            )
        earlier = reviews.setdefault(int(number), {})
        for name, text in review.items():
            if earlier.setdefault(name, text) != text:
                raise InputError(
                    f"{where}: candidate {number:g} has the {name} {text!r}, and {earlier[name]!r} above. Keep one."
                )
    return reviews


def reviewed(run: Run, verdicts: Name | None = None) -> QTable:
    """The candidates with `REVIEW_COLUMNS`, and their levels raised. `meta["verdicts"]` lists the files read.

    Verdicts saved in a recipe's fields hold for the rows on which the recipe's own say nothing.
    """
    if verdicts is None:
        _require_not_reviewed_above(run)
    table = run.candidates.copy()
    reviews: list[Review] = [{} for _ in range(len(table))]
    sources = [(_usual_file(field), field, table["field"] == name, "field_id") for name, field in run.fields.items()]
    sources += [(_usual_file(run) if verdicts is None else locate(verdicts), run, np.ones(len(table), bool), "id")]
    table.meta["verdicts"] = [str(path) for path, *_ in sources if path is not None]
    for path, search, covered, key in sources:
        by_id = {} if path is None else _read(path, search)
        for index in np.flatnonzero(covered):
            reviews[index] |= by_id.get(int(table[key][index]), {})
    for name, meaning in REVIEW_COLUMNS.items():
        table[name] = np.array([review.get(name, "") for review in reviews], str)
        table[name].description = meaning
    followup, confirmed = (
        np.array([not _NO_EVIDENCE.search(text) for text in table[name]], bool) & (table["verdict"] != "false")
        for name in ("followup", "confirmed")
    )
    table["level"][:] = with_outside(np.asarray(table["level"]), followup, confirmed)
    return table
