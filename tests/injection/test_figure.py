"""The figure is drawn, without a warning, whatever became of the fakes."""

import io

import numpy as np
import pytest
from matplotlib.image import imread

from tests.injection.test_curves import UNFIT, logistic, simulate
from xstack.injection.curves import fit_curves
from xstack.present.completeness import figure

pytestmark = pytest.mark.filterwarnings("error")


def draw(fakes):
    return imread(io.BytesIO(figure(fakes, fit_curves(fakes))))


@pytest.mark.parametrize("zero_point", [30.0, None])
def test_an_ordinary_run_with_notes_that_look_like_mathematics(zero_point):
    fakes = simulate(logistic(), edges=(0, 1, 3, 5), zero_point=zero_point)
    fakes.meta["notes"] = [r"Read from $HOME/\bad_{name$."]
    assert draw(fakes).std() > 0.1


@pytest.mark.parametrize("case", ["one fake", "all recovered", "all lost", "one brightness"])
def test_fakes_with_no_fit(case):
    assert draw(simulate(**UNFIT[case])).std() > 0.05


@pytest.mark.parametrize("fastest", [0, 2])
def test_ranges_in_which_no_fake_counts(fastest):
    fakes = simulate(logistic(), edges=(1, 3, 5))
    fakes["counted"] = np.asarray(fakes["rate"]) < fastest
    assert draw(fakes).std() > 0
