import json

import numpy as np
import pytest
import scipy.signal

import metaici
from benchmarks import loops
from benchmarks.regression import __main__ as regression
from benchmarks.regression.figures import Figure, count, coverage, error, fit


def test_a_fraction_of_a_sample_of_dead_time_is_exact():
    b, a = loops.Path(2.0, (5.0,)).sampled(3.25)
    step = scipy.signal.lfilter(b, a, np.ones(20))
    assert step[1:] == pytest.approx(2 * (1 - np.exp(-(np.arange(1, 20) - 0.25) / 5)))


@pytest.mark.parametrize("loop", [loops.draw(0), loops.draw(5), loops.draw(10), loops.draw_pair(0)])
def test_a_log_without_a_load_follows_its_plant_and_its_law(loop):
    assert "load none" in loop.label and metaici.check_law(loop.episode).agrees
    (b, a), log = loop.plant.polynomials, loop.episode
    y = sum(
        scipy.signal.lfilter(np.r_[np.zeros(int(late)), b[0, j]], a[0, j], log.u[:, j] - log.u[0, j])
        for j, late in enumerate(loop.plant.dead_times)
    )
    # What is left is the sensor's noise, which is white.
    left = (log.y[:, 0] - y)[len(y) // 2 :]
    assert left.std() < 1.2 * np.diff(left).std() / np.sqrt(2)


def test_a_failed_fit_gets_the_worst_score():
    assert fit([np.nan, -np.inf, 90]).value == -100 and error([np.nan, np.inf, 1]).value == 1000


def test_tolerances_follow_the_spread():
    assert count([True, False] * 50, "higher").tolerance == pytest.approx(5, rel=0.1)
    assert fit([90, 90, 90]).tolerance == 0.5 < fit([80, 90, 95]).tolerance


@pytest.mark.parametrize(
    ("before", "after", "code"),
    [
        ({"a": fit([90])}, {"a": fit([89.6])}, 0),
        ({"a": fit([90])}, {"a": fit([89.4])}, 1),
        ({"a": error([10])}, {"a": error([1])}, 0),
        ({"a": error([10])}, {"a": error([12])}, 1),
        ({"a": coverage([0.9])}, {"a": coverage([1.0])}, 1),
        ({"a": fit([90])}, {"a": Figure(np.nan, "higher")}, 1),
        ({"a": fit([90])}, {"b": fit([90])}, 1),
        ({"a": fit([90])}, None, 1),
    ],
)
def test_the_exit_code_tells_a_regression(tmp_path, monkeypatch, before, after, code):
    results, path = iter([before, after]), tmp_path / "stored.json"
    monkeypatch.setitem(regression.SECTIONS, "loops", (lambda trial: dict(next(results)), 2))
    assert regression.main(["loops", "--stored", str(path), "--store"]) == 0
    assert list(json.loads(path.read_text())) == ["loops, seeds 0 to 1"]
    assert regression.main(["loops", "--stored", str(path)]) == code


def test_the_short_form_needs_stored_figures(tmp_path, monkeypatch):
    monkeypatch.setitem(regression.SECTIONS, "loops", (lambda trial: {"a": fit([90])}, 2))
    assert regression.main(["loops", "--short", "--stored", str(tmp_path / "none.json")]) == 1
