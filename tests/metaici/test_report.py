import base64
import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from plants import OVEN, PI, Lag, oven_episode, record, white

import metaici
from metaici.models.linearization import LinearPlant
from metaici.report.dynamics import Dynamics, step_response
from metaici.report.holdout import holdout
from metaici.report.page import write_report
from metaici.report.summary import Summary
from metaici.report.verdict import Evidence
from metaici.tuning.forms import Units


def answers(model, episode, unseen=True):
    return [use.answer for use in Evidence.of(model, episode, unseen).uses]


def lag(pole, gain=1.0, delay=0):
    return LinearPlant(np.array([[pole]]), np.array([[gain]]), np.eye(1), np.array([delay]), None, None)


def test_the_time_constant_and_the_step_response_are_the_textbook_ones():
    plant = lag(pole := np.exp(-0.5 / 20), 3 * (1 - pole), 4)
    assert [mode[:2] for mode in Dynamics(plant, 0.5, 200.0).modes] == [("lag", pytest.approx(20))]
    assert step_response(plant, np.arange(0, 48, 4))[[1, -1]].ravel() == pytest.approx([0, 3 * (1 - np.exp(-1))])


@pytest.mark.parametrize(("pole", "kind"), [(1.0, "slow"), (1.0001, "slow"), (1.1, "unstable")])
def test_a_plant_that_never_settles_is_named(pole, kind):
    found = Dynamics(lag(pole), 1.0, 100.0)
    assert (found.modes[0].kind, found.settles) == (kind, False)


def test_the_verdict_follows_the_evidence(oven):
    assert answers(oven, oven_episode(1)) == ["Yes"] * 3
    assert answers(replace(oven, notes=("A doubt.",)), oven_episode(1)) == ["With care"] * 3


@pytest.mark.parametrize(("gain", "answer"), [(0.2, "Yes"), (0.15, "With care"), (0.4, "No")])
def test_a_failed_residual_test_is_judged_by_what_it_does_to_the_margin(oven, gain, answer):
    evidence = Evidence.of(oven, oven_episode(3, Lag(0.9, gain, 300.0, 50.0), noise=0.1), True)
    assert (evidence.test.passes, evidence.uses[0].answer) == (answer == "Yes", answer)


def test_a_model_that_is_unstable_where_the_plant_is_not_gets_a_no():
    unstable = metaici.fit(record(Lag(1.2, 1.0), metaici.Gain(0.7), r=white(200), noise=0.02, seed=9), order=1)
    rest = metaici.Episode(0.02 * white(200), np.zeros(200), dt=1.0)
    use = Evidence.of(unstable, rest).uses[0]
    assert use.answer == "No" and "without feedback" in use.reason


def test_one_clean_step_is_enough():
    log = record(OVEN, PI, setpoint=np.repeat([300.0, 310.0], 150), y0=300.0, u0=50.0, noise=0.02)
    model = metaici.fit(log)
    assert Evidence(model, [log], False, holdout(metaici.fit, [log])).uses[0].answer == "Yes"
    assert holdout(pytest.fail, [log[:165]]) is None


def test_the_page_copes_with_missing_samples_and_any_name(oven, tmp_path):
    log, name = oven_episode(1), "\u6e29\u5ea6 $^$ <\x01>"
    y = np.where(np.arange(len(log.y))[:, None] % 37 == 5, np.nan, log.y)
    write_report(replace(oven, names={"y": [name]}), log.with_signals(y=y), tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    images = [ElementTree.fromstring(base64.b64decode(each)) for each in re.findall(r'base64,([^"]+)', page)]
    assert name[:6] in "".join(images[0].itertext()) and "Passed." in page


def test_the_page_opens_with_the_advice_and_has_no_code_in_its_text(oven, tmp_path):
    write_report(oven, oven_episode(1), tmp_path / "page.html", unseen=True)
    text = re.sub(r"(?s)<style>.*?</style>|<pre>.*?</pre>|<[^>]+>", " ", (tmp_path / "page.html").read_text())
    headings = ["What to change", "What that gains", "How sure we are: confident", "Proposed gains", "Equations"]
    assert sorted(headings, key=text.index) == headings
    assert not re.findall(r"\b(?:inf|nan|None|limsup|posterior)\b|\de[-+]\d|\w\(\w+=", text)


def test_a_gain_of_unknown_sign_gets_a_no(oven):
    evidence = Evidence.of(oven, oven_episode(1), True)
    evidence.proposal.process.intervals["gain"] = (-0.5, 3.0)
    assert evidence.uses[0].answer == "No" and "raises or lowers" in evidence.uses[0].reason


def test_no_gain_is_promised_against_a_law_that_misses_the_log(oven):
    log = oven_episode(1)
    evidence = Evidence.of(oven, log.with_signals(u=log.u[:, 0] + 0.2 * log.u.std() * white(len(log), 5)), True)
    assert re.search(r"only roughly follows the logged u: it is off by [12]\d", " ".join(evidence.doubts))
    assert Summary.of(evidence, Units()).benefits == []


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
