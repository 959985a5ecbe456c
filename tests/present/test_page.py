import csv
import io
import json
import os
import re
import shutil
import uuid
from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import expect

import xstack
from tests.helpers import mover, pixels, write
from tests.present.browser import LAPTOP, chromium, show, watched
from xstack.candidates.table import UNKNOWN, as_ecsv
from xstack.candidates.vet import MEANINGS, Flag
from xstack.evidence.stored import EXPOSURES, Run, open_run
from xstack.evidence.verdicts import reviewed
from xstack.paths import locate, write_whole
from xstack.present import rows
from xstack.present.page import render, report
from xstack.synthetic import Night

NIGHT = Night(shape=(96, 128), exposures=18, centre=(0.001, 60.0), seed=2)
MOVERS = [(30, 30, 5, -3, 60), (90, 60, -4, 4, 25), (40, 70, 3, 5, 12), (100, 25, -5, -2, 10)]
MARKUP = '</script><script>window.ran = 1</script><!--<script><img src=x onerror="window.ran = 1">$data &amp; \ud800'


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    frames = write(NIGHT, folder / "frames", [mover(NIGHT, *each) for each in MOVERS])
    assert xstack.search(frames, pixels(3, 8), output=folder / "run")["accepted"].tolist() == [True] * 4
    return folder / "run"


@pytest.fixture
def run(searched, tmp_path):
    return shutil.copytree(searched, tmp_path / "run")


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def tab(browser):
    with watched(browser) as opened:
        yield opened


def edited(run, *, bundle=lambda bundle: bundle, exposures=lambda table: table):
    """The run, as if its search had found something else."""

    class Edited(Run):
        def bundle(self, index):
            return bundle(super().bundle(index))

        def table(self, name):
            return exposures(super().table(name)) if name == EXPOSURES else super().table(name)

    return Edited(**vars(open_run(run)))


def show_run(tab, run):
    (path := run.folder / "report.html").write_text(render(run), encoding="utf-8")
    return show(tab, path)


def data_of(page):
    return json.loads(re.search('type="application/json">(.*?)</script>', page)[1])


def ids(tab):
    return [int(text) for text in tab.locator("#table td:first-child").all_inner_texts()]


def verdicts(tab):
    return tab.locator("#table td:last-child").all_inner_texts()


def press(tab, *keys):
    for key in keys:
        tab.keyboard.press(key)


def saved(tab, path):
    with tab.expect_download() as download:
        press(tab, "s")
    assert download.value.suggested_filename == "verdicts.csv"
    download.value.save_as(path)
    return list(csv.reader(io.StringIO(path.read_bytes().decode(), newline="")))


def greys(tab, panel):
    """A stamp as the eye sees it, with row 0 at the top. Blue, as the pointer is yellow."""
    script = "c => c.getContext('2d').getImageData(0, 0, 360, 360).data.filter((_, i) => i % 4 == 2).join()"
    return np.array(tab.locator("#stamps canvas").nth(panel).evaluate(script).split(","), int).reshape(360, 360)


def test_the_first_screen_has_the_table_and_all_of_a_candidate(tab, run):
    show(tab, report(run))
    assert "4 accepted" in tab.inner_text("#summary") and ids(tab) == [1, 2, 3, 4]
    assert (tab.locator("#stamps canvas").count(), tab.locator("#plots .chart").count()) == (6, 3)
    for part in ("#table", "#stamps", "#plots", "#facts", "#confirmed"):
        box = tab.locator(part).bounding_box()
        assert box["y"] + box["height"] <= LAPTOP["height"] and box["x"] + box["width"] <= LAPTOP["width"]
    evidence, opened = tab.inner_text("#evidence"), open_run(run)
    assert "extrapolated" in evidence and "95%" in evidence and opened.digest(0)[:16] in evidence
    for sentence in opened.candidates.meta["nulls"]["cannot_see"].values():
        assert sentence in tab.inner_text("#nulls")
    assert tab.locator("#nulls .extrapolation").evaluate("path => path.getTotalLength()") > 20
    assert tab.locator("#exposures .chart").count() == 6 and "Not measured" in tab.inner_text("#completeness")


def test_a_faint_source_stands_out_and_blinks_in_fewer_frames(tab, run):
    show(tab, report(run))
    expect(tab.locator("figcaption").last).to_have_text(re.compile("Blink [3-9] of 12"))
    press(tab, "j", "j", "j")
    expect(tab.locator("figcaption").last).to_have_text(re.compile("Blink . of [3-9]$"))
    smooth = greys(tab, 0)
    assert smooth[175:185, 175:185].mean() > 220 and np.median(smooth) < 90
    press(tab, "g")
    assert (greys(tab, 0) != smooth).mean() > 0.5


def test_stamps_have_y_up_and_a_third_may_be_empty(tab, run):
    def lopsided(bundle):
        corner = np.full_like(bundle.with_stars, 0.01)
        corner[:3, :3] = 1e4
        return replace(bundle, with_stars=corner, stamp_group=bundle.stamp_group.clip(0, 1))

    image = greys(show_run(tab, edited(run, bundle=lopsided)), 1)
    assert image[-5, 5] == 255 and max(image[5, 5], image[5, -5], image[-5, -5]) < 128
    assert np.median(greys(tab, 4)) == 0


def test_sorting_filtering_and_the_map(tab, run):
    opened = open_run(run)
    opened.candidates["accepted"][1], opened.candidates["flags"] = False, ["", "edge", "", ""]
    opened.candidates["false_tracks"] = [0.5, np.nan, 10, 2]
    assert ids(show_run(tab, opened)) == [1, 3, 4]
    (track,) = tab.locator("#field .grey.dots").all()
    track.scroll_into_view_if_needed()
    box = track.bounding_box()
    tab.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    assert tab.inner_text("#title") == "Candidate 2" and MEANINGS[Flag.EDGE] in tab.inner_text("#flags")
    for order in ([1, 4, 3, 2], [3, 4, 1, 2]):
        tab.click("[data-column=false_tracks]")
        assert ids(tab) == order
    press(tab, "r")
    tab.click("[data-filter=unreviewed]")
    assert ids(tab) == [3, 4, 1]


def test_keys_mark_advance_and_undo_but_not_in_a_field_or_out_of_sight(tab, run):
    press(show(tab, report(run)), "r", "f", "ArrowDown", "u")
    assert verdicts(tab) == ["real", "false", "", "unsure"]
    press(tab, "z", "k", "ArrowUp", "c", "Control+u")
    assert verdicts(tab) == ["real", "", "", ""]
    press(tab, "z", "n", *"rjus", "Enter", "j", "k")
    assert (verdicts(tab), tab.input_value("#note")) == (["real", "false", "", ""], "rjus")
    tab.click("[data-goto=exposures]")
    press(tab, "r")
    assert verdicts(tab) == ["real", "false", "", ""]


def test_verdicts_go_from_the_browser_to_the_table_and_back(tab, browser, run):
    opened, note = open_run(run), '=1+1, "Müller"'
    assert opened.candidates["level"][0] == 2
    show(tab, report(run))
    for name, text in {"note": note, "followup": "seen at 695", "confirmed": "2019 FA1"}.items():
        tab.fill(f"#{name}", text)
    press(tab, "Escape", "r", "j", "f")
    assert saved(tab, run / "verdicts.csv") == [
        ["id", "verdict", "note", "followup", "confirmed", "bundle"],
        ["1", "real", f"'{note}", "seen at 695", "2019 FA1", f"sha256:{opened.digest(0)[:16]}"],
        ["3", "false", "", "", "", f"sha256:{opened.digest(2)[:16]}"],
    ]
    table = reviewed(opened)
    assert (table["verdict"].tolist(), table["note"][0], table["level"][0]) == (["real", "", "false", ""], note, 4)
    with watched(browser) as another:
        assert verdicts(show(another, report(run))) == ["real", "", "false", ""]
        assert another.input_value("#note") == note and "L4" in another.inner_text("#evidence")


def test_marks_survive_a_reload_until_a_newer_file_overrules_them(tab, run, tmp_path):
    warnings = []
    tab.on("dialog", lambda dialog: (warnings.append(dialog.type), dialog.accept()))
    press(show(tab, report(run)), "r", "u")
    tab.reload()
    assert (verdicts(tab), warnings) == (["real", "unsure", "", ""], ["beforeunload"])
    assert "2 marks not saved" in tab.inner_text("#status")
    saved(tab, path := tmp_path / "mine.csv")
    tab.reload()
    assert (verdicts(tab), warnings) == (["real", "unsure", "", ""], ["beforeunload"])
    path.write_text(path.read_text().replace("unsure", "false"))
    assert verdicts(show(tab, report(run, verdicts=path))) == ["real", "false", "", ""]


def test_text_stays_text(tab, run):
    def with_markup(table):
        table["file"] = table["notes"] = [MARKUP] * len(table)
        table["share"][0], table["mjd_utc"][0], table["fwhm"][0] = 0, np.nan, np.nan
        return table

    opened = edited(run, exposures=with_markup)
    opened.candidates.meta.update(notes=[MARKUP], reference_file=MARKUP, settings={MARKUP: MARKUP})
    opened.candidates["motion_class"] = opened.candidates["flags"] = [MARKUP] * 4
    show_run(tab, opened)
    for part in ("#notes", "#table", "#evidence", "#exposures", "#settings"):
        assert tab.locator(part).evaluate(
            "(node, text) => node.textContent.includes(JSON.parse(text))", json.dumps(MARKUP)
        )
    assert tab.evaluate("[window.ran, document.scripts.length, document.images.length]") == [None, 2, 0]
    assert "Set aside (1)" in tab.inner_text("#exposures")


def test_a_notebook_shows_it_in_a_sandbox_that_has_no_storage(tab, run, tmp_path):
    made = report(run)
    assert os.fspath(made) == str(made) == str(run / "report.html")
    (notebook := tmp_path / "notebook.html").write_text(f"<meta charset=utf-8>{made._repr_html_()}", encoding="utf-8")
    inner = show(tab, notebook).frame_locator("iframe")
    inner.locator("button[data-verdict=real]").click()
    expect(inner.locator("#status")).to_contain_text("cannot be kept")
    assert saved(tab, tmp_path / "verdicts.csv")[1][:2] == ["1", "real"]


@pytest.mark.parametrize("count", [0, 1, 4])
def test_a_result_of_format_1_with_no_wcs(tab, run, count):
    table = open_run(run).candidates[:count]
    table.remove_columns([name for name in UNKNOWN if name != "level"])
    table.meta = {name: table.meta[name] for name in ("threshold", "plan", "inputs", "settings")} | {"format": 1}
    for name in ("ra", "dec", "rate_ra", "rate_dec"):
        table[name] *= np.nan
    (run / "candidates.ecsv").write_bytes(as_ecsv(table))
    press(show(tab, report(run)), "r", "j", "z", "n", "g")
    text = tab.inner_text("body")
    assert ("no evidence bundles" if count else "found no candidates") in text and "No null searches ran" in text
    assert len(ids(tab)) == count and not re.search("NaN|undefined", text)


def test_thousands_of_exposures_are_binned_with_outliers_kept_apart(tab, run):
    def long(bundle):
        pairs, used = np.array([[12.0], [4.0]]).repeat(5000, axis=1), np.ones(5000, bool)
        pairs[0, 7], pairs[:, -50:], used[7], used[-50:] = 4000, 0, False, False
        return replace(bundle, mjd_utc=60000 + np.arange(5000) / 24e3, pairs=pairs, used=used)

    opened = edited(run, bundle=long, exposures=lambda table: table[np.arange(5000) % len(table)])
    curve = data_of(render(opened))["rows"][0]["curve"]
    assert (curve["used"]["flux"], curve["left_out"]["flux"]) == ([3] * 99, [1000, None])
    assert curve["used"]["error"][1] == pytest.approx(200**-0.5, rel=1e-4)
    assert "50 exposures a point" in show_run(tab, opened).text_content("#curve")
    assert tab.locator("#curve .left-out").get_attribute("d").count("M") == 2


def test_pictures_go_to_the_accepted_first(tab, run, monkeypatch):
    monkeypatch.setattr(rows, "MOST_PICTURED", 2)
    opened = open_run(run)
    opened.candidates["accepted"][0] = False
    assert ["stamps" in row for row in data_of(render(opened))["rows"]] == [False, True, True, False]
    press(show_run(tab, opened), "j", "j")
    assert "Only 2 candidates" in tab.inner_text("#notes") and "Only 2 candidates" in tab.inner_text("#stamps")


def test_a_recipe_across_ra_0_with_completeness(tab, searched, tmp_path):
    shutil.copytree(searched.parent / "frames", tmp_path / "data/a")
    other = replace(NIGHT, centre=(359.9, 60.0), exposures=8, seed=3)
    write(other, tmp_path / "data/b", [mover(other, 50, 50, 4, 3, 40)])
    steps = '[search]\nrate = "1:4"\nthreshold = 8\n[completeness]\nfakes = 20\nflux = "100:3000"\n'
    (tmp_path / "r.toml").write_text(f'output = "out"\nworkers = 1\n{steps}[[field]]\neach = "data/*"\n')
    xstack.run(tmp_path / "r.toml")
    press(show(tab, report(tmp_path / "out")), "j")
    assert "b, id 1" in tab.inner_text("#measured") and tab.locator("#stamps canvas").count() == 6
    labels = tab.locator("#field text").all_text_contents()
    assert "RA (deg)" in labels and "0" in labels and any(label.startswith("359.9") for label in labels)
    assert tab.locator("#completeness .chart").count() == 1
    show(tab, report(tmp_path / "out/fields/a"))
    assert tab.locator("#completeness img").evaluate("image => image.naturalWidth") > 1000
    assert "Plateau" in tab.inner_text("#completeness")


def test_null_counts_are_per_search(searched):
    data = data_of(render(open_run(searched)))
    for curve in data["scores"][1:]:
        runs = [
            run for run in data["nulls"]["runs"] if (run["kind"], run["pooled"]) == (curve["kind"], curve["pooled"])
        ]
        tracks, searches = (sum(run[name] for run in runs) for name in ("tracks", "searches"))
        assert max(curve["count"], default=0) == pytest.approx(tracks / searches, rel=1e-4)
    assert data["scores"][0]["count"][:4] == [1, 2, 3, 4]


def test_a_run_in_a_store_gets_its_report_there(searched):
    store = locate(f"memory://{uuid.uuid4().hex}/run")
    for path in searched.rglob("*"):
        if path.is_file():
            write_whole(store / str(path.relative_to(searched)), path.read_bytes())
    write_whole(store / "report.html", b"old")
    made = report(str(store))
    assert str(made) == str(store / "report.html") and len(data_of(made.path.read_text())["rows"]) == 4
