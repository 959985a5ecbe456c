import re

import numpy as np
import pytest
from astropy.table import QTable

from xstack.errors import InputError
from xstack.evidence.bundle import bundle_name, sha256
from xstack.evidence.stored import Run
from xstack.evidence.verdicts import reviewed
from xstack.paths import locate


def make_run(folder, levels=(2, 2, 2, 1), **columns):
    folder.mkdir(parents=True, exist_ok=True)
    ids = np.arange(1, len(levels) + 1)
    run = Run(locate(folder), QTable({"id": ids, "level": np.array(levels, int), **columns}))
    vars(run)["hashes"] = {bundle_name(number): sha256(f"{folder.name}{number}".encode()) for number in ids}
    return run


@pytest.fixture
def run(tmp_path):
    return make_run(tmp_path / "run")


def review(run, text):
    (run.folder / "verdicts.csv").write_bytes(text.encode())
    return reviewed(run)


def test_with_no_file_the_columns_are_empty(run, tmp_path):
    table = reviewed(run)
    assert {text for name in ("verdict", "note", "followup", "confirmed") for text in table[name]} == {""}
    assert (list(table["level"]), table.meta["verdicts"]) == ([2, 2, 2, 1], [])
    assert len(reviewed(make_run(tmp_path / "empty", ()))) == 0


def test_the_file_that_the_report_saves(run):
    table = review(
        run,
        "id,verdict,note,followup,confirmed,bundle\r\n"
        f'2,real,"\'=1+1, ""é""\nand more",\'+2 nights,,sha256:{run.digest(1)[:16]}\r\n'
        f"3,,'tis faint,'-,,sha256:{run.digest(2)[:16]}\r\n",
    )
    assert list(table["verdict"]) == ["", "real", "", ""]
    assert list(table["note"]) == ["", '=1+1, "é" and more', "'tis faint", ""]
    assert list(table["level"]) == [2, 3, 2, 1]
    assert run.candidates.colnames == ["id", "level"]
    assert list(run.candidates["level"]) == [2, 2, 2, 1]


@pytest.mark.parametrize(
    "text",
    [
        "id,verdict\n1,real\n2,false\n4,unsure",
        "\ufeffID;Verdict\r\n1;Yes\r\n2;FALSE\r\n4;Maybe\r\n;\r\n",
        "My review\n\nverdict\tid\tby\naccept\t1.0\tme\nRejected.\t002\tme\n?\t4\tme\n-\t3\tme\n",
        "id verdict\n1 TRUE\n2 n\n2 no\n4 unsure\n",
    ],
)
def test_files_as_people_type_them(run, text):
    assert list(review(run, text)["verdict"]) == ["real", "false", "", "unsure"]


def test_levels_need_each_step(run):
    rows = "1,real,night 2,MPEC\n2,real,,MPEC\n3,false,night 2,MPEC\n4,real,night 2,MPEC"
    assert list(review(run, f"id,verdict,followup,confirmed\n{rows}")["level"]) == [4, 2, 2, 1]


@pytest.mark.parametrize("word", ["no", "None", "-", "N/A", "FALSE", "0", "?", "not yet", "requested", "was not seen"])
def test_a_denial_is_not_evidence(run, word):
    table = review(run, f"id,verdict,followup,confirmed\n1,real,{word},yes\n2,real,November 3,{word}")
    assert list(table["level"][:2]) == [2, 3]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1,real,sha256:0123456789abcdef", "line 2: this verdict is for another run"),
        ("1,real,\n9,real,", "line 3: .* has no candidate 9"),
        ("1.5,real,", "line 2: .* has no candidate 1.5"),
        (",false,", "line 2: the id is missing"),
        ("#1,false,", "line 2 may be a row or a comment"),
        ("1,flase,", "line 2: the verdict is 'flase'"),
        ("1,real,\n2,real,\n1,no,", "line 4: candidate 1 has the verdict 'false', and 'real' above"),
    ],
)
def test_mistakes_name_the_line(run, rows, message):
    with pytest.raises(InputError, match=f"verdicts.csv, {message}"):
        review(run, f"id,verdict,bundle\n{rows}\n")


def test_a_row_sorted_above_the_heading_is_not_lost(run):
    with pytest.raises(InputError, match="a row above the heading"):
        review(run, "1,false\nid,verdict\n")


@pytest.mark.parametrize("name", ["verdicts (1).csv", "verdicts.csv.txt", "my_Verdicts.tsv", "verdict.csv"])
@pytest.mark.parametrize("usual", [False, True])
def test_a_file_that_would_be_ignored_is_an_error(run, name, usual):
    if usual:
        review(run, "id,verdict\n1,real")
    (stray := run.folder / name).write_text("id,verdict\n1,false")
    with pytest.raises(InputError, match=re.escape(f"{name} looks like verdicts")):
        reviewed(run)
    assert reviewed(run, stray)["verdict"][0] == "false"


def test_copies_and_lock_files_are_not(run):
    for name in ("verdicts (1).csv", "~$verdicts.csv", ".~lock.verdicts.csv#", "verdicts.csv~"):
        (run.folder / name).write_text("id,verdict\n1,false" if "(" in name else "lock")
    assert review(run, "id,verdict\n1,false")["verdict"][0] == "false"


def test_a_named_file_must_exist(run):
    with pytest.raises(InputError, match="does not exist"):
        reviewed(run, run.folder / "mine.csv")


def test_a_recipe_takes_its_fields_verdicts(tmp_path):
    recipe = make_run(tmp_path, (2, 2, 2), field=["b", "a", "a"], field_id=[1, 1, 2])
    fields = vars(recipe)["fields"] = {name: make_run(tmp_path / "fields" / name) for name in "ab"}
    review(fields["a"], "id,verdict\n1,false\n2,false\n3,real")
    assert list(reviewed(recipe)["verdict"]) == ["", "false", "false"]
    table = review(recipe, f"id,verdict,bundle\n3,real,sha256:{fields['a'].digest(1)[:16]}")
    assert list(table["verdict"]) == ["", "false", "real"]
    with pytest.raises(InputError, match="verdicts for the whole recipe"):
        reviewed(fields["b"])
