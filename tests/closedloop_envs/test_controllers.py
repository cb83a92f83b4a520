import copy
import pickle

import control
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from closedloop_envs import PID, Cascade, Controller, Gain, LinearController
from closedloop_envs.controllers import feedback

DT = 0.1
MODES = ["clamp", "conditional", "back_calculation"]
KP, KI, KD = np.array([[1.0, 0.3], [-0.2, 0.8]]), np.array([[2.0, 0.5], [0.0, 1.5]]), np.diag([0.05, 0.1])
CONTROLLERS = [
    Gain(KP, feedback_limit=0.8, limits=(-1, 1.5)),
    *[PID(KP, KI, KD, dt=DT, limits=(-1, 1.5), derivative_filter=0.2, anti_windup=mode) for mode in MODES],
    LinearController(0.5 * KP, KI, KD, KP, dt=DT, limits=(-1, 1.5)),
    PID(
        KP,
        KI,
        KD,
        dt=DT,
        setpoint_weight=[0.5, 1],
        setpoint_rate=2,
        measurement_filter=0.2,
        dead_band=0.01,
        rate_limit=9,
        limits=(-1, 1.5),
    ),
]


def signals(ny=1, nu=1, batch=()):
    """y, setpoint and r, slow and large enough to saturate and recover several times."""
    rng = np.random.default_rng(0)
    wave = 1.5 * np.sin(np.arange(120) / 8).reshape(-1, *[1] * len(batch), 1)
    y = wave + 0.2 * rng.normal(size=(120, *batch, ny))
    return (
        y,
        np.repeat(0.3 * rng.normal(size=(12, *batch, ny)), 10, 0),
        0.3 * rng.normal(size=(120, *batch, nu)),
    )


def run(controller, y, setpoint, r, u0=None):
    xc, inputs = controller.init(y[0], setpoint[0], u0), []
    for sample in zip(y, setpoint, r, strict=True):
        xc, u = controller.step(xc, *sample)
        inputs.append(np.asarray(u))
    return np.array(inputs)


def textbook_pid(gains, y, setpoint, r, limits, mode, on="error", tf=0.0, tracking_time=None):
    kp, ki, kd = map(np.atleast_2d, gains)
    e = setpoint - y
    differentiated = e if on == "error" else -y
    integral, derivative, inputs = np.zeros(len(kp)), np.zeros(len(kp)), []
    for k in range(len(y)):
        derivative = (tf * derivative + kd @ (differentiated[k] - differentiated[max(k - 1, 0)])) / (tf + DT)
        new = integral + DT * ki @ e[k]
        if mode == "clamp":
            new = np.clip(new, *limits)
        demand = r[k] + kp @ e[k] + new + derivative
        u = np.clip(demand, *limits)
        if mode == "conditional":
            pushing = ((demand > limits[1]) & (new > integral)) | ((demand < limits[0]) & (new < integral))
            new = np.where(pushing, integral, new)
        if mode == "back_calculation":
            new = new + DT / tracking_time * (u - demand)
        integral = new
        inputs.append(u)
    return np.array(inputs)


@pytest.mark.parametrize("k", [0.7, [0.7, -0.4], KP])
def test_gain_limits_the_feedback_before_r_and_the_actuator_after(k):
    matrix = k * np.eye(2) if np.ndim(k) == 0 else np.atleast_2d(k)
    y, setpoint, r = signals(2, len(matrix))
    expected = np.clip(r + np.clip((setpoint - y) @ matrix.T, -0.4, 0.4), -0.6, 0.5)
    assert_allclose(run(Gain(k, feedback_limit=0.4, limits=(-0.6, 0.5)), y, setpoint, r), expected)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("on", "tf"), [("error", 0.0), ("error", 0.3), ("measurement", 0.3)])
@pytest.mark.parametrize(
    ("gains", "limits"),
    [
        ((1.2, 2.0, 0.1), (-1.0, 1.5)),
        (([1.2, -0.5], [2.0, 0.0], [0.1, 0.2]), (-1.0, 1.5)),
        ((KP, KI, KD), (np.array([-1.0, -2.0]), np.array([1.5, 0.5]))),
    ],
    ids=["siso", "two outputs", "mimo"],
)
def test_pid_follows_its_recursion(gains, limits, mode, on, tf):
    nu, ny = np.atleast_2d(gains[0]).shape
    data = signals(ny, nu)
    pid = PID(
        *gains,
        dt=DT,
        limits=limits,
        anti_windup=mode,
        derivative_on=on,
        derivative_filter=tf,
        tracking_time=0.4,
    )
    expected = textbook_pid(gains, *data, limits, mode, on, tf, tracking_time=0.4)
    assert 0.1 < np.mean((expected == limits[0]) | (expected == limits[1])) < 0.9
    assert_allclose(run(pid, *data), expected, atol=1e-12)


@pytest.mark.parametrize("form", ["subtract", "cut"])
def test_pid_with_every_form_follows_its_recursion(form):
    y, setpoint, r = (signal[:, 0] for signal in signals())
    s = m = y[0]
    integral, u, expected = 0.0, 0.0, []
    for k in range(len(y)):
        s, before, m = s + np.clip(setpoint[k] - s, -0.05, 0.05), m, (0.3 * m + DT * y[k]) / (0.3 + DT)
        e = 0 if abs(s - m) <= 0.2 else s - m - 0.2 * np.sign(s - m) * (form == "subtract")
        integral += 2.0 * DT * e
        demand = r[k] + 1.2 * (e - 0.6 * s) + integral - 0.1 * (m - before) / DT
        u = np.clip(np.clip(demand, u - 0.4, u + 0.4), -1, 1.5)
        integral += (u - demand) / 4
        expected.append(u)
    forms = {"setpoint_weight": 0.4, "setpoint_rate": 0.5, "measurement_filter": 0.3, "dead_band": 0.2, "rate_limit": 4}
    windup = {"limits": (-1, 1.5), "anti_windup": "back_calculation", "tracking_time": 0.4}
    pid = PID(1.2, 2.0, 0.1, dt=DT, derivative_on="measurement", dead_band_form=form, **forms, **windup)
    assert_allclose(run(pid, *signals())[:, 0], expected, atol=1e-12)
    # Of all those, only the filter is felt around the loop.
    z = np.exp(0.7j)
    linear = (1.2 + 2.0 * DT / (1 - 1 / z) + 0.1 * (1 - 1 / z) / DT) * DT / (0.3 + DT - 0.3 / z)
    assert pid.to_control()(z) == pytest.approx(linear)


def test_with_no_weight_on_the_setpoint_the_clamp_is_that_of_arduinos_p_on_measurement():
    y, setpoint, r = signals()
    y, setpoint = y + 300, setpoint + 300
    total, expected = 0.5, []
    for k in range(len(y)):
        total = np.clip(total + 2.0 * DT * (setpoint[k] - y[k]) * (k > 0) - 1.2 * (y[k] - y[max(k - 1, 0)]), -1, 1.5)
        expected.append(total)
    found = run(PID(1.2, 2.0, dt=DT, limits=(-1, 1.5), setpoint_weight=0), y, setpoint, 0 * r, np.array([0.5]))
    assert_allclose(found, expected, atol=1e-9)


@pytest.mark.parametrize("inner_output", [0, 1])
def test_a_cascade_is_one_loop_driving_the_setpoint_of_another(inner_output):
    outer, inner = PID(1.2, 2.0, dt=DT, limits=(-1, 1)), PID(0.5, 3.0, 0.01, dt=DT, limits=(-2, 2))
    cascade, (y, setpoint, r) = Cascade(outer, inner, inner_output=inner_output), signals(2, 1)
    target = run(outer, y[:, [1 - inner_output]], setpoint[:, [1 - inner_output]], 0 * r)
    assert_allclose(run(cascade, y, setpoint, r), run(inner, y[:, [inner_output]], target, r))
    assert run(cascade, y, setpoint, 0 * r, np.array([0.7]))[0] == pytest.approx(0.7)
    first, second = (loop.to_control()(1j) for loop in (outer, inner))
    assert_allclose(cascade.to_control(2)(1j)[0, [1 - inner_output, inner_output]], [first * second, second])
    assert Cascade(**cascade.settings()) == cascade != cascade.replace(limits=(0, 1))


class Doubled(PID):
    def step(self, xc, y, setpoint, r):
        return super().step(xc, setpoint + 2 * (y - setpoint), setpoint, r)


class Scaled(Gain):
    def __init__(self, factor):
        super().__init__(1.0)
        self.factor = factor

    def feedback(self, xc, y, setpoint):
        return self.factor * super().feedback(xc, y, setpoint)


@pytest.mark.parametrize(("own", "same"), [(Doubled(0.4, 1, dt=DT), PID(0.8, 2, dt=DT)), (Scaled(3), Gain(3))])
def test_a_subclass_is_run_as_it_is_written(own, same):
    assert_allclose(run(own, *signals()), run(same, *signals()))
    y = np.array([0.3])
    xc = same.init(y, y)
    assert_allclose(feedback(own, xc, y, 0 * y, y), same.feedback(xc, y, 0 * y))
    assert own.to_control()(1j) == pytest.approx(same.to_control()(1j))
    assert not own.pure
    assert own == own.replace() and Scaled(2) != own != PID(0.4, 1, dt=DT)


def test_tracking_time_defaults_to_the_integral_time():
    pid = PID(1.2, 2.0, dt=DT, limits=(-1, 1), anti_windup="back_calculation")
    expected = textbook_pid((1.2, 2.0, 0.0), *signals(), (-1, 1), "back_calculation", tracking_time=0.6)
    assert_allclose(run(pid, *signals()), expected, atol=1e-12)


def test_pid_without_integral_action_has_no_pole_at_one():
    assert np.abs(np.linalg.eigvals(PID(1, 0, 0.2, dt=DT, derivative_filter=0.1).linear(1)[0])).max() < 1


def test_standard_form():
    assert PID.from_standard(2.0, ti=4.0, td=0.25, dt=DT) == PID(2.0, 0.5, 0.5, dt=DT)
    assert PID.from_standard(2.0, dt=DT) == PID(2.0, dt=DT)


@pytest.mark.parametrize("on", ["error", "both"])
def test_linear_controller_follows_its_recursion(on):
    rng, nv = np.random.default_rng(1), 2 if on == "error" else 4
    a, b, c, d = (0.3 * rng.normal(size=shape) for shape in [(3, 3), (3, nv), (2, 3), (2, nv)])
    y, setpoint, r = signals(2, 2)
    xc, expected = np.zeros(3), []
    for v, rk in zip(setpoint - y if on == "error" else np.hstack([setpoint, y]), r, strict=True):
        expected.append(np.clip(rk + c @ xc + d @ v, -0.5, 0.5))
        xc = a @ xc + b @ v
    controller = LinearController(a, b, c, d, dt=DT, limits=(-0.5, 0.5), on=on)
    assert_allclose(run(controller, y, setpoint, r), expected, atol=1e-12)


@pytest.mark.parametrize(
    ("system", "dt"),
    [
        (control.tf([2, -1], [1, -0.5], DT), None),
        (control.tf([2, -1], [1, -0.5], True), DT),
        (control.tf([1, 2], [1, 5]), DT),
    ],
    ids=["discrete", "unknown period", "continuous"],
)
def test_from_control_matches_python_control(system, dt):
    y, setpoint, r = signals()
    controller = LinearController.from_control(system, dt=dt)
    discrete = system.sample(DT, "tustin") if system.isctime(strict=True) else system
    expected = control.forced_response(discrete, U=(setpoint - y)[:, 0]).outputs
    assert controller.dt == DT
    assert_allclose(run(controller, y, setpoint, r)[:, 0], r[:, 0] + expected, atol=1e-10)


def test_from_control_takes_a_static_gain():
    controller = LinearController.from_control(control.tf(3, 1), dt=DT)
    assert_allclose(run(controller, *signals()), run(Gain(3), *signals()))


@pytest.mark.parametrize("controller", CONTROLLERS)
def test_batches_and_torch_agree_with_single_numpy_runs(controller):
    data, u0 = signals(2, 2, batch=(3,)), np.full((3, 2), 0.2)
    batched = run(controller, *data, u0)
    assert_allclose(batched[:, 1], run(controller, *(s[:, 1] for s in data), u0[1]), atol=1e-12)
    assert_allclose(batched, run(controller, *map(torch.from_numpy, (*data, u0))), atol=1e-12)


@pytest.mark.parametrize("controller", CONTROLLERS[1:])
def test_init_starts_the_output_at_u0(controller):
    y, setpoint, u0 = np.array([0.1, -0.2]), np.array([0.2, 0.0]), np.array([0.7, -0.3])
    assert_allclose(controller.step(controller.init(y, setpoint, u0), y, setpoint, np.zeros(2))[1], u0)


@pytest.mark.parametrize("controller", CONTROLLERS)
def test_controllers_are_values(controller):
    assert isinstance(controller, Controller)
    for twin in (pickle.loads(pickle.dumps(controller)), copy.deepcopy(controller), controller.replace()):
        assert twin == controller and hash(twin) == hash(controller)
        assert_allclose(run(twin, *signals(2, 2)), run(controller, *signals(2, 2)))
    assert controller.replace(limits=None) != controller
    with pytest.raises(AttributeError, match="replace"):
        controller.limits = None


class Cubic:
    """A user's controller, with limits and without a `feedback` method."""

    def init(self, y0, setpoint0, u0=None):
        return y0[..., :0]

    def step(self, xc, y, setpoint, r):
        return xc, (r + (setpoint - y) ** 3).clip(-1, 1)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_feedback_of_a_users_controller_is_found_beyond_its_limits(convert):
    y = np.array([[0.0], [0.5], [-3.0], [20.0]])
    u = np.array([[0.3], [-0.9], [0.99], [0.0]])
    found = feedback(Cubic(), convert(y[:, :0]), convert(y), convert(0 * y), convert(u))
    assert_allclose(np.asarray(found), -(y**3), atol=1e-9)


def test_feedback_of_a_builtin_ignores_the_actuator_limit():
    y = np.array([3.0])
    assert_allclose(feedback(Gain(2, limits=(-1, 1)), y[:0], y, 0 * y, -np.ones(1)), [-6])


@pytest.mark.parametrize(
    ("build", "names"),
    [
        (lambda: Gain(np.nan), "k must be finite"),
        (lambda: Gain("high"), "numeric"),
        (lambda: Gain(1, feedback_limit=-1), "feedback_limit"),
        (lambda: Gain(1, limits=(1, 0)), "limits"),
        (lambda: Gain(1, limits=5), "limits"),
        (lambda: Gain([1, 2, 3]).bounds(2), "2 outputs"),
        (lambda: Gain(1, limits=([0, 0, 0], 1)).bounds(2), "limits for 3"),
        (lambda: PID(1, dt=0), "dt"),
        (lambda: PID(1, dt=DT, setpoint_rate=0), "setpoint_rate must be positive"),
        (lambda: PID(1, dt=DT, dead_band=-1), "dead_band must be 0 or more"),
        (lambda: PID(1, dt=DT, measurement_filter=[1, 2, 3]).bounds(2), "measurement_filter for 3"),
        (lambda: Cascade(PID(1, dt=1), PID(1, dt=DT)), "one sample time"),
        (lambda: Cascade(Gain(1), Cubic()), "inner loop must be"),
        (lambda: Cascade(Gain(1), Gain(1)).bounds(1), "two outputs"),
        (lambda: LinearController.from_control(control.tf(1, [1, 1], None), dt=DT), "dt=None"),
        (lambda: PID(1, dt=DT, derivative_filter=-1), "derivative_filter"),
        (lambda: PID(1, dt=DT, anti_windup="none"), "anti_windup"),
        (lambda: PID(1, dt=DT, derivative_on="y"), "derivative_on"),
        (lambda: PID([1, 2], 0.5, dt=DT).bounds(2), "one shape"),
        (lambda: LinearController(np.eye(2), [1, 2, 3], [1, 2], 0, dt=DT), "b must have shape"),
        (lambda: LinearController(0.5, 1, 1, 0, dt=DT, on="both").bounds(1), "2 columns"),
        (lambda: LinearController.from_control(control.tf([1, 1, 1], [1, 0]), dt=DT), "derivative_filter"),
        (lambda: LinearController.from_control(control.tf(1, [1, 1])), "Pass dt"),
        (lambda: LinearController.from_control(control.tf(1, [1, 1], 0.2), dt=DT), "sample time 0.2"),
    ],
)
def test_bad_settings_are_refused(build, names):
    with pytest.raises(ValueError, match=names):
        build()
