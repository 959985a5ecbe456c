"""The general functions against plain loops, and the paper's findings in brief."""

import json

import numpy as np
import pytest
from astropy.table import MaskedColumn, QTable, Table
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import false_discovery_control

from benchmarks import ecad as findings
from benchmarks.ecad import as_reference, as_views
from xstack.errors import InputError
from xstack.evidence import ecad

SCORE = st.sampled_from([-np.inf, -1.0, 0.0, 0.5, 1.0, 2.0, np.inf, np.nan])
STRATUM, QUALITY = st.sampled_from(["deep", "shallow", "odd"]), st.sampled_from([0.0, 0.5, 1.0, np.nan])
VIEWS = st.lists(st.tuples(st.integers(0, 4), st.integers(0, 3), STRATUM, SCORE, QUALITY), max_size=30)
REFERENCE = st.lists(st.tuples(STRATUM, SCORE, QUALITY), max_size=60)
NAMES = ["source", "group", "stratum", "score", "quality"]


def columns(rows, names):
    return {name: [row[index] for row in rows] for index, name in enumerate(names)}


def plain_p(stratum, score, quality, reference):
    if not quality >= 0.5:
        return np.nan
    alike = [s for where, s, q in reference if where == stratum and q >= 0.5 and not np.isnan(s)]
    return 1.0 if np.isnan(score) else (1 + sum(s >= score for s in alike)) / (1 + len(alike))


def plain_conjunction(source, views, p, least):
    groups = {}
    for view, each in zip(views, p, strict=True):
        if view[0] == source and not np.isnan(each):
            groups.setdefault(view[1], []).append(each)
    rising = sorted(len(group) * min(group) for group in groups.values())
    return min(1.0, (len(rising) - least + 1) * rising[least - 1]) if len(rising) >= least else 1.0


def standing_out(unusual, sources, size):
    """`unusual` sources beat all `size` reference views, and the rest beat none."""
    scores = np.where(np.arange(sources) < unusual, 9.0, -9.0)[:, None] * np.ones(3)
    return as_views(scores), as_reference(np.linspace(-1, 1, size))


@settings(deadline=None, max_examples=60)
@given(VIEWS, REFERENCE)
def test_assess_equals_plain_loops(views, reference):
    tables = columns(views, NAMES), columns(reference, NAMES[2:])
    p, sources = [plain_p(*view[2:], reference) for view in views], list(dict.fromkeys(view[0] for view in views))
    np.testing.assert_allclose(ecad.view_p(*tables, least_quality=0.5), p)
    table = ecad.assess(*tables, fdr=0.6, least_quality=0.5)
    assert list(table["source"]) == sources
    assert list(table["n_groups"]) == [len({v[1] for v in views if v[0] == s and v[4] >= 0.5}) for s in sources]
    for least in (1, 2, 3):
        expected = [plain_conjunction(source, views, p, least) for source in sources]
        combined = ecad.partial_conjunction(p, tables[0]["source"], tables[0]["group"], least=least)[1]
        np.testing.assert_allclose(combined, expected)
        if least < 3 and sources:
            np.testing.assert_allclose(table[f"p_l{least}"], expected)
            np.testing.assert_allclose(table[f"q_l{least}"], false_discovery_control(expected))
    assert list(table["level"]) == [2 if row["q_l2"] <= 0.6 else int(row["q_l1"] <= 0.6) for row in table]
    assert json.loads(json.dumps(table.meta, allow_nan=False)) == table.meta
    assert table.meta["resolution"]["met"] or table.meta["notes"]


@settings(deadline=None)
@given(st.lists(st.floats(0, 1), min_size=1, max_size=40))
def test_adjusted_p_values_equal_scipys(p):
    np.testing.assert_allclose(ecad.benjamini_hochberg(p), false_discovery_control(p), atol=1e-300)


def test_a_missing_p_value_still_counts_as_a_test():
    assert ecad.benjamini_hochberg([0.01, np.nan]).tolist() == [0.02, 1]


def test_every_kind_of_table_gives_the_same():
    views, reference = standing_out(5, 10, 100)
    views["stratum"], reference["stratum"] = ["deep"] * 30, ["deep"] * 100
    expected = ecad.assess(views, reference)
    assert list(expected["level"]) == [2] * 5 + [0] * 5
    as_in_fits = Table(reference | {"stratum": np.array(reference["stratum"], "S")})
    assert all(ecad.assess(QTable(views), as_in_fits) == expected)
    frame = pytest.importorskip("pandas").DataFrame
    assert all(ecad.assess(frame(views), frame(reference)) == expected)


def test_a_masked_score_is_no_evidence():
    views, reference = standing_out(1, 1, 99)
    views["score"] = MaskedColumn(views["score"], mask=[True, True, False])
    assert ecad.view_p(Table(views), reference).tolist() == [1, 1, 0.01]


def test_empty_tables_keep_every_column():
    views, reference = standing_out(5, 10, 100)
    nothing, unsupported = ecad.assess(Table(), reference), ecad.assess(views, {"stratum": [], "score": []})
    assert len(nothing) == 0 and nothing.colnames == unsupported.colnames and nothing.meta["notes"] == []
    assert not unsupported["level"].any() and unsupported.meta["strata"] == {"0": 0}
    assert unsupported.meta["resolution"]["least_discoveries"] is None and "empty" in unsupported.meta["notes"][0]


@pytest.mark.parametrize(("unusual", "sources", "size"), [(5, 100, 50), (1, 30, 120), (7, 1000, 2000)])
def test_the_stated_remedies_for_a_small_reference_work(unusual, sources, size):
    def claimed(unusual, size):
        return np.sum(ecad.assess(*standing_out(unusual, sources, size))["level"] == 2)

    meta = ecad.assess(*standing_out(unusual, sources, size)).meta
    met, least, unresolved, needed = meta["resolution"].values()
    assert not met and unresolved == unusual and f"{needed} reference views" in meta["notes"][0]
    assert (claimed(unusual, needed), claimed(unusual, needed - 3)) == (unusual, 0)
    assert (claimed(least, size), claimed(least - 1, size)) == (least, 0)


@pytest.mark.parametrize(("contamination", "met"), [(None, None), (0, True), (0.004, True), (0.006, False)])
def test_purity_is_judged_only_on_a_given_contamination(contamination, met):
    meta = ecad.assess(*standing_out(10, 100, 1000), contamination=contamination).meta
    assert meta["purity"] == {"met": met, "limit": pytest.approx(0.005), "contamination": contamination}
    assert len(meta["notes"]) == (met is False)


def test_a_survey_as_its_own_reference_finds_nothing_and_warns():
    scores = findings.survey(np.random.default_rng(0), 0.02)[0]
    table = ecad.assess(as_views(scores), as_reference(scores))
    assert not np.any(table["level"] == 2) and "may be impure" in table.meta["notes"][0]


def test_a_class_with_few_examples_cannot_reject():
    rng = np.random.default_rng(0)
    few, enough = (ecad.class_p([[50, 50], [np.nan, 0]], rng.normal(size=(n, 2)), ["ring"] * n) for n in (37, 38))
    assert few.unexplained.tolist() == [False, False] and "ring has 37 examples and needs 38" in few.notes[0]
    assert enough.unexplained.tolist() == [True, False] and enough.notes == []
    assert ecad.class_p([3.0], [1.0], ["alone"]).p.tolist() == [[1]]


def test_the_class_test_ignores_units_and_the_order_of_a_catalogue():
    rng = np.random.default_rng(0)
    examples, features = np.sort(rng.normal(size=2000)), rng.normal(size=(2000, 2))
    examples = np.column_stack([examples, rng.normal(size=2000)])
    plain, scaled = (ecad.class_p(features * unit, examples * unit, [0] * 2000) for unit in (1, np.array([1, 1024])))
    np.testing.assert_allclose(plain.p, scaled.p)
    assert 0.025 < plain.unexplained.mean() < 0.075


def test_high_levels_need_their_record():
    level = np.arange(5)
    yes, no = np.ones(5, bool), np.zeros(5, bool)
    assert ecad.with_outside(level, no, yes).tolist() == [0, 1, 2, 2, 2]
    assert ecad.with_outside(level, yes, no).tolist() == [0, 1, 3, 3, 3]
    assert ecad.with_outside(level, yes, yes).tolist() == [0, 1, 4, 4, 4]
    assert ecad.with_outside([2], MaskedColumn([True], mask=[True]), [True]).tolist() == [2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda v, r: ecad.assess(v, r, fdr=10), "fdr is 10"),
        (lambda v, r: ecad.assess(v, r, contamination=-1), "contamination is -1"),
        (lambda v, r: ecad.assess(v, r, least_quality=0.5), "no quality column"),
        (lambda v, r: ecad.assess(v | {"quality": [1, 1, 1]}, r), "Only one of views and reference"),
        (lambda v, r: ecad.assess(r, r), "no column source, group"),
        (lambda v, r: ecad.assess(v, [1.0]), "reference is a list"),
        (lambda v, r: ecad.assess(v | {"score": [1]}, r), "Lengths differ"),
        (lambda v, r: ecad.assess(v | {"score": list("abc")}, r), "does not hold numbers"),
        (lambda v, r: ecad.assess(v | {"group": [0, np.nan, 1]}, r), "missing or unusable labels"),
        (lambda v, r: ecad.assess(v | {"source": ["a", None, "a"]}, r), "missing or unusable labels"),
        (lambda v, r: ecad.conformal_p([1], [1], ["deep"]), "Give both"),
        (lambda v, r: ecad.benjamini_hochberg([2.0]), "outside 0 to 1"),
        (lambda v, r: ecad.partial_conjunction([0.1], [0], [0], least=0), "least is 0"),
        (lambda v, r: ecad.class_p([[1, 2]], [[1, 2, 3]], ["a"]), "2 columns"),
        (lambda v, r: ecad.class_p([1], [np.nan], ["a"]), "missing values"),
        (lambda v, r: ecad.with_outside([2], ["no"], [False]), "Give True"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call(*standing_out(1, 1, 5))


@pytest.mark.parametrize(
    ("part", "size"),
    [
        (findings.replication, 10),
        (findings.calibration, 100_000),
        (findings.resolution, 2),
        (findings.purity, 3),
        (findings.known_classes, 5),
        (findings.trap, 20),
    ],
)
def test_the_findings_hold(part, size):
    assert part(None, size)
