import numpy as np
import pytest

import xstack
from tests.helpers import pixels
from xstack.cube.stack import stack_of
from xstack.engine.plan import make_plan
from xstack.engine.trials import false_tracks, threshold_for
from xstack.settings import Detection
from xstack.tasks import Sizes


def plan_of(awkward, motion, memory=10**9, **detection):
    return make_plan(stack_of(awkward.cube), motion, awkward.cube.wcs, Detection(**detection), Sizes(memory, 1, 0))


@pytest.mark.parametrize("volume", [1e3, 1e9, 1e16])
def test_the_threshold_holds_the_false_alarm_rate(volume):
    assert 1 - np.exp(-false_tracks(volume, threshold_for(volume, 0.01))) == pytest.approx(0.01)


def test_a_tighter_mismatch_budget_is_kept_and_leaves_the_threshold_alone(awkward):
    loose, tight = (plan_of(awkward, pixels(3, 15), mismatch=budget).summary for budget in (0.3, 0.15))
    assert tight["mismatch"] <= 0.155 < loose["mismatch"] <= 0.305
    assert tight["threshold"] == loose["threshold"]


@pytest.mark.parametrize("angle", [None, [350, 20], [100, 100]])
def test_every_asked_track_has_one_task_and_a_template_nearby(awkward, angle):
    plan, stack = plan_of(awkward, pixels(10, 150, angle), memory=16_000_000), stack_of(awkward.cube)
    bank, random = plan.design.tiers[0].bank(0), np.random.default_rng(0)
    banks = {block: bank.templates(block)[0] for block in {task.block for task in plan.tasks}}
    for velocity in bank.velocities.sample(random.uniform(size=(200, 2)), 0)[0]:
        distance, block, nearest = min(
            (miss.min(), block, tuple(templates[miss.argmin()]))
            for block, templates in banks.items()
            for miss in [np.hypot(*(templates - velocity).T)]
        )
        assert distance <= bank.step / np.sqrt(3) + 1e-9
        x, y = random.uniform(60, 200, 2) - np.array(nearest) * random.choice(stack.hours)
        track = np.array([y, x]) + np.array(nearest)[::-1] * stack.hours[:, None]
        if ((track >= stack.footprints[:, ::2]) & (track < stack.footprints[:, 1::2])).all(axis=1).sum() >= 5:
            tiles = [task.tile for task in plan.tasks if task.block == block]
            assert sum(tile.y0 <= y < tile.y1 and tile.x0 <= x < tile.x1 for tile in tiles) == 1


def test_the_plan_predicts_the_ideal_depth(awkward):
    summary = xstack.plan(awkward.cube, awkward.motion)
    assert summary["limiting_flux"] * awkward.night.snr_per_count == pytest.approx(summary["threshold"], rel=0.08)
