import re
import shutil
from pathlib import Path

import pytest

from xstack import InputError
from xstack.recipes.merge import MERGED_COLUMNS
from xstack.recipes.recipe import read_recipe

ROOT = Path(__file__).resolve().parents[2]
TOP, FIELD = 'output = "out"\nrate = "2:25"\n', '[[field]]\nname = "a"\ninputs = "frames"\n'


def read(folder, text):
    (folder / "r.toml").write_text(text, encoding="utf-8")
    return read_recipe(folder / "r.toml")


@pytest.mark.parametrize("example", sorted((ROOT / "pipelines").glob("*.toml")), ids=lambda path: path.name)
def test_the_examples_parse(example, tmp_path):
    (tmp_path / "data/night/ccd01").mkdir(parents=True)
    assert read_recipe(shutil.copy(example, tmp_path)).fields


def test_the_manual_parses_and_has_the_added_columns(tmp_path):
    page = (ROOT / "docs/pipelines.md").read_text()
    (tmp_path / "data/night/ccd01").mkdir(parents=True)
    recipe = read(tmp_path, re.findall(r"```toml\n(.*?)```", page, re.DOTALL)[0])
    assert [field.name for field in recipe.fields] == ["east", "ccd01"]
    assert all(f"| `{name}` | {MERGED_COLUMNS[name][1]} |" in page for name in ("field", "field_id", "also_in"))


def test_settings_are_read_as_typed_and_overridden(tmp_path):
    text = '\ufeffoutput = "out"\r\nsite = 568\n[Search]\nrate = [2, 25]\nRate-Unit = "px/hr"\nfalse-alarm = "1e-3"\n'
    text += 'workers = 2\nscratch = "tmp"\n' + FIELD + '[[field]]\nname = 7\ninputs = ["memory://b", "/c"]\n'
    recipe = read(tmp_path, text + 'table = "t.csv"\n[field.search]\nthreshold = 8\nangle = " 350 : 20"')
    a, b = recipe.fields
    assert (recipe.output, recipe.resources) == (tmp_path / "out", {"workers": 2, "scratch": str(tmp_path / "tmp")})
    assert (a.inputs, a.options) == ([str(tmp_path / "frames")], {"site": "568", "false_alarm": 1e-3})
    assert (b.name, b.inputs) == ("7", ["memory://b", "/c"])
    assert b.options == {"site": "568", "threshold": 8, "table": str(tmp_path / "t.csv")}
    assert b.motion.describe() == {"motion": "linear", "rate": [2, 25], "rate_unit": "pix/h", "angle": [350, 20]}


def test_each_makes_a_field_of_every_folder_but_the_output(tmp_path):
    for name in ("n1/c1", "n1/c2.zarr", "n2/c1", "out/c1"):
        (tmp_path / "night [1]" / name).mkdir(parents=True)
    (tmp_path / "night [1]/n1/c3.txt").touch()
    recipe = read(tmp_path / "night [1]", TOP + '[[field]]\neach = "*/c*/"\nname = "x"\ninputs = "diff"')
    assert [field.name for field in recipe.fields] == ["x_n1_c1", "x_n1_c2", "x_n2_c1"]
    assert recipe.fields[0].inputs == [str(tmp_path / "night [1]/n1/c1/diff")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TOP + "treshold = 7\n" + FIELD, "unknown key 'treshold'. Did you mean 'threshold'"),
        (TOP + "[serach]\n" + FIELD, "Did you mean 'search'"),
        (TOP + FIELD.replace("field", "fields"), "Did you mean 'field'"),
        (TOP + FIELD + "fwmh = 3", "field 'a': unknown key 'fwmh'. Did you mean 'fwhm'"),
        (TOP + FIELD + "workers = 2", "Move it to the top"),
        (TOP + FIELD + "fwhm = true", "fwhm must be a number, not True"),
        (TOP + FIELD + "differenced = 'maybe'", "true or false"),
        (TOP + FIELD + "rate = 5", "rate must be a range"),
        (TOP + FIELD + "rate = '9:2'", "wrong order"),
        (TOP + FIELD + "rate = 2:25", "not valid TOML.*line 6"),
        (TOP + FIELD + "threshold = 7\nfalse_alarm = 0.1", "Give threshold or false_alarm"),
        (TOP + FIELD + "patch = 3", "at least 32 pixels"),
        (TOP + "workers = 0\n" + FIELD, "workers must be a whole number from 1"),
        (TOP + "[search]\nrate = '1:2'\n" + FIELD, "given twice"),
        (TOP + FIELD + FIELD.replace('"a"', '"A"'), "would share a folder"),
        *((TOP + FIELD.replace('"a"', name), "cannot name") for name in ('".."', '"a/b"', '"/a"', "'a\\b'", '"a|b"')),
        (TOP + "[[field]]\neach = 'none*'", "no folder matches"),
        (TOP + "[[field]]\nname = 'a'", "no inputs"),
        (TOP, "no fields"),
        (FIELD, "no folder for the results"),
        ('output = "out"\n' + FIELD, "no rate"),
    ],
)
def test_a_mistake_is_one_clear_error(text, message, tmp_path):
    with pytest.raises(InputError, match=rf"r\.toml.*{message}"):
        read(tmp_path, text)
