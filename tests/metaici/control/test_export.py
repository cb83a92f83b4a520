import control
import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose
from plants import PI


def test_the_linear_oven_has_the_true_pole_gain_and_margins(oven):
    system, exact = oven.linearize(), control.tf([0.2], [1, -0.9], 1.0)
    assert isinstance(system, control.StateSpace) and system.dt == 1
    assert_allclose([system.poles().max(), system.dcgain()], [0.9, 2], rtol=0.02)
    margins = [control.stability_margins(PI.to_control() * g, method="frd")[1] for g in (system, exact)]
    assert_allclose(*margins, rtol=0.02)


def test_the_operating_point_comes_from_y_from_u_or_from_both(pendulum):
    def stiffness(**point):
        return -np.prod(np.log(pendulum.linearize(**point).poles().astype(complex)) / 0.05).real

    assert stiffness(y=[0, 0]) == pytest.approx(-4, abs=0.2)
    assert stiffness(y=[2.5, 0]) == pytest.approx(-4 * np.cos(2.5), abs=0.4)
    assert stiffness(u=4 * np.sin(1)) == pytest.approx(-4 * np.cos(1), abs=0.3)
    assert stiffness(y=[1, 0], u=0) == pytest.approx(stiffness(y=[1, 0]), abs=0.02)


@pytest.mark.parametrize("name", ["tanks", "ren"])
def test_the_linear_system_predicts_small_deviations_from_rest(request, name):
    model = request.getfixturevalue(name)
    rest, nudge = np.tile(model.profile.u_mean, (600, 1)), np.zeros((600, model.nu))
    nudge[500:, 0] = 1e-4
    expected = (model.simulate(rest + nudge) - model.simulate(rest))[500:-1]
    found = control.forced_response(model.linearize(u=rest[0]), inputs=nudge[500:].T, squeeze=False).outputs.T
    assert_allclose(found, expected, atol=1e-7)


@pytest.mark.parametrize("name", ["lienard", "tanks", "ren"])
def test_the_nonlinear_system_simulates_as_the_model_does(request, name):
    model = request.getfixturevalue(name)
    u, y0 = np.linspace(*model.profile.u_range, 20), model.profile.y_mean
    response = control.input_output_response(
        model.to_control(), model.dt * np.arange(20), u.T, model.plant.init(y0), squeeze=False
    )
    assert_allclose(response.outputs.T, model.simulate(u, y0=y0)[:-1], atol=1e-9)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", ["lienard", "quadratic", "process"])
def test_onnxruntime_steps_as_the_model_does(request, name, tmp_path):
    model = request.getfixturevalue(name)
    model.export_onnx(tmp_path / "step.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["step.onnx"]
    assert b".py" not in (tmp_path / "step.onnx").read_bytes()
    session = onnxruntime.InferenceSession(tmp_path / "step.onnx")
    for rows in (1, 64):
        x, u = model.profile.states[:rows], model.profile.inputs[:rows]
        next_x, next_y = session.run(["next_x", "next_y"], {"x": x, "u": u})
        assert_allclose(next_x, model.plant.step(x, u), rtol=1e-10, atol=1e-10)
        assert_allclose(next_y, model.plant.output(next_x), atol=1e-9)


@pytest.mark.parametrize(("point", "names"), [({"y": 1.0}, r"shape \(2,\)"), ({"u": np.nan}, "finite")])
def test_bad_points_are_refused(pendulum, point, names):
    with pytest.raises(ValueError, match=names):
        pendulum.linearize(**point)
