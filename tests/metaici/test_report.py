import re
from dataclasses import replace

import control
import numpy as np
import pytest
from plants import Lag, oven_episode, record, white

import metaici
from metaici.report.dynamics import Dynamics
from metaici.report.holdout import holdout
from metaici.report.page import write_report
from metaici.report.verdict import Evidence


def answers(model, episode, unseen=True):
    return [use.answer for use in Evidence(model, model.evaluate(episode), unseen).uses]


def test_gain_time_constant_and_dead_time_are_the_textbook_ones():
    pole = np.exp(-0.5 / 20)
    system = control.ss(control.tf([3 * (1 - pole)], [1, -pole, 0, 0, 0, 0], 0.5))
    found = Dynamics(system.A, system.B, system.C, 0.5, 200.0)
    assert (found.gain.item(), found.dead_time.item()) == pytest.approx((3, 2))
    assert [mode[:2] for mode in found.modes] == [("lag", pytest.approx(20))]
    assert found.time_to(0.632).item() == pytest.approx(22, abs=0.5)
    assert found.response(np.array([0.3])).item() == pytest.approx(system(np.exp(0.15j)))


@pytest.mark.parametrize(("pole", "kind"), [(1.0, "slow"), (1.0001, "slow"), (1.1, "unstable")])
def test_a_plant_that_never_settles_has_no_gain(pole, kind):
    found = Dynamics(np.array([[pole]]), np.eye(1), np.eye(1), 1.0, 100.0)
    assert (found.modes[0].kind, np.isnan(found.gain.item())) == (kind, True)


def test_the_verdict_follows_the_evidence(oven):
    assert answers(oven, oven_episode(1)) == ["Yes"] * 3
    assert answers(oven, oven_episode(), unseen=False) == ["With care"] * 3
    assert answers(replace(oven, notes=("A doubt.",)), oven_episode(1)) == ["With care"] * 3
    # Feedback makes another plant's y look much the same; its u and its open loop do not.
    assert answers(oven, oven_episode(1, Lag(0.9, 0.2, 300.0, 30.0)))[1:] == ["No", "No"]


def test_the_residual_test_passes_noise_and_catches_a_wrong_plant(oven):
    def passes(plant):
        return Evidence(oven, oven.evaluate(oven_episode(3, plant, noise=0.5)), True).tests[0].passes

    assert passes(Lag(0.9, 0.2, 300.0, 50.0))
    assert not passes(Lag(0.8, 0.4, 300.0, 50.0))


def test_the_trial_fit_never_sees_what_it_is_scored_on(oven):
    seen = []
    trial = holdout(lambda task: seen.extend(task) or oven, [oven_episode()])
    assert sum(map(len, seen)) == round(400 * (1 - trial.share))
    assert 0.19 < trial.share <= 0.5


def test_the_page_of_an_unstable_plant_explains_it_and_needs_nothing_else(tmp_path):
    train, test = (record(Lag(1.2, 1.0), metaici.Gain(0.7), r=white(200, s), noise=0.02, seed=s + 9) for s in (0, 1))
    write_report(metaici.fit(train, order=1), test, tmp_path / "page.html", unseen=True)
    page = (tmp_path / "page.html").read_text()
    assert re.search(r"an error doubles every 3\.8", page)
    assert set(re.findall(r'(?:src|href)="(\w+:)', page)) == {"data:"}
