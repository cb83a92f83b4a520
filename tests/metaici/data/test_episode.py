import numpy as np
import pytest
from plants import PI, Lag, Proportional, oven_episode, record, white

from metaici import PID, Episode, Gain, LinearController

Y, U = white(11), white(10, 1)


@pytest.mark.parametrize("rows", [10, 11])
def test_y_has_as_many_rows_as_u_or_one_more(rows):
    episode = Episode(Y[:rows], U, dt=0.1)
    assert (episode.y.shape, episode.u.shape, episode.steps) == ((rows, 1), (10, 1), rows - 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": np.where(np.arange(11) == 3, np.inf, Y)}, r"y must be finite.*\[3\]"),
        ({"y": Y * np.nan}, "NaN in every row"),
        ({"u": np.full(10, np.inf)}, "u must be finite"),
        ({"u": U[:8]}, r"y \(11, 1\) and u \(8, 1\)"),
        ({"y": Y[None]}, r"\(1, 11\)"),
        ({"y": np.zeros((2, 11, 1))}, "one Episode for each record"),
        ({"y": ["a"] * 11}, "real numbers"),
        ({"u": None}, "u is missing"),
        ({"dt": 0}, "dt"),
        ({"controller": PID(1, dt=0.2)}, "dt=0.1; got dt=0.2"),
        ({"controller": Gain([[1.0], [2.0]])}, "drives 2 inputs"),
        ({"controller": 3.0}, "controller must be"),
    ],
)
def test_bad_input_names_its_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        Episode(**{"y": Y, "u": U, "dt": 0.1} | arguments)


def test_the_callers_arrays_are_neither_changed_nor_shared():
    y = Y.copy()
    episode = Episode(y, U, dt=1)
    y[0] = 99
    assert episode.y[0, 0] == Y[0]


def test_with_a_setpoint_r_is_zero_even_under_a_wrong_law():
    log = oven_episode()
    episode = Episode(log.y, log.u, setpoint=log.setpoint, dt=1, controller=PI.replace(kp=2.0))
    assert not episode.r.any()
    assert np.abs(episode.replayed.u - log.u).max() > 1


def test_with_neither_r_is_derived_on_unsaturated_rows():
    log = record(Lag(), Gain(2.0, limits=(-1, 1)), r=white(200))
    episode = Episode(log.y, log.u, dt=1, controller=log.controller)
    assert np.array_equal(episode.closed, np.abs(log.u[:, 0]) < 1)
    assert np.allclose(episode.r[episode.closed], log.r[episode.closed])


@pytest.mark.parametrize("controller", [Gain(0.7), PID(0.5, 0.1, 0.2, dt=1), Proportional()])
def test_a_missing_u_comes_from_the_law(controller):
    log = record(Lag(), controller, r=white(50))
    episode = Episode(log.y, r=log.r, dt=1, controller=controller)
    assert episode.u_assumed
    assert np.allclose(episode.u, log.u)


def test_a_log_that_starts_mid_run_recovers_the_controllers_state():
    log = oven_episode()
    late = Episode(log.y[123:], log.u[123:], setpoint=log.setpoint[123:], dt=1, controller=PI)
    assert np.allclose(late.replayed.u, late.u, atol=1e-6)


def test_a_slice_is_an_episode_with_its_controller_state():
    log = oven_episode()
    part = log[60:80]
    assert np.array_equal(part.y, log.y[60:81])
    assert np.array_equal(part.replayed.xc, log.replayed.xc[60:81])
    with pytest.raises(ValueError, match="consecutive"):
        log[::2]


def test_manual_stretches_are_open_loop_and_no_transition_is_lost():
    log = oven_episode()
    parts = log.split((np.arange(400) >= 100) & (np.arange(400) < 150))
    assert [(part.controller, part.manual, part.steps) for part in parts] == [
        (PI, False, 100),
        (None, True, 50),
        (PI, False, 250),
    ]
    assert np.allclose(parts[2].replayed.u, log.u[150:], atol=1e-6)
    assert parts[1].under(PI).controller is None
    with pytest.raises(ValueError, match="each of 400 rows"):
        log.split([True, False])


def test_an_episode_without_a_controller_keeps_its_setpoint_for_one():
    log = oven_episode()
    again = Episode(log.y, log.u, setpoint=log.setpoint, dt=1).under(PI)
    assert np.allclose(again.replayed.u, log.u)
    assert not again.r_derived


@pytest.mark.parametrize(
    "controller",
    [
        PID(0.5, 0.1, 0.2, dt=1, limits=(-1, 1), anti_windup="back_calculation"),
        PID(0.5, 0.1, dt=1, limits=(-1, 1), anti_windup="conditional"),
        Gain(2.0, feedback_limit=0.5, limits=(-1, 1)),
        LinearController(0.5, 1.0, 0.2, 0.3, dt=1, limits=(-1, 1)),
        Proportional(),
    ],
)
def test_a_disturbance_is_an_input_that_the_controller_leaves_alone(controller):
    log, load = record(Lag(), controller, r=white(60)), 10 * white(60, 1)
    episode = Episode(log.y, log.u, r=log.r, dt=1, controller=controller, disturbance=load)
    assert (episode.nu, episode.disturbances, episode.own_controller) == (2, 1, controller)
    assert np.allclose(episode.replayed.u, np.column_stack([log.u, load]))
