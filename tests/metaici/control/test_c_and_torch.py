"""A model as C and as a torch module runs as it does in NumPy."""

import ctypes
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import scipy.signal
import torch
from numpy.testing import assert_allclose
from plants import ROOT, Lag, Proportional, record, white

import metaici
from closedloop_envs import Parameter

needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")


class Sway(metaici.Operator):
    """A user's operator that runs on torch alone."""

    def setup(self, tasks, seed):
        return {"pole": 2.0, "gain": 0.1}, {}

    def build(self, params, constants):
        return Lag(torch.sigmoid(params["pole"]), params["gain"])


@pytest.fixture(scope="module")
def own():
    return metaici.fit(record(Lag(), Proportional(), r=white(100), noise=0.01), operator=Sway())


@pytest.fixture(scope="module")
def koopman():
    return metaici.load(ROOT / "tests/metaici/files/v1-koopman-hybrid-model.safetensors")


@pytest.fixture(scope="module")
def mechanism():
    """A `Sparse` model with every part."""
    return metaici.load(ROOT / "tests/metaici/files/v5-sparse-model.safetensors")


@pytest.fixture(scope="module")
def grey_box():
    """`Equations` in NumPy, with a dead time."""

    def heater(x, u, *, gain, lag):
        return (gain * np.sqrt(1 + u * u) - x) / lag

    unknowns = {"gain": Parameter(1.0, 0.5, 2.0), "lag": Parameter(5.0, 2.0, 20.0, (1, np.inf))}
    u = 2 + white(80)
    y = scipy.signal.lfilter([0, 0, 0.2], [1, -0.9], np.sqrt(1 + u * u)) + 0.01 * white(80, 1)
    return metaici.fit(metaici.Episode(y, u, dt=1.0), operator=metaici.Equations(heater, unknowns, order=1))


@pytest.fixture(scope="module")
def slow(tanks):
    return with_dead_times(tanks, [400, 0])


def with_dead_times(model, samples):
    changed = replace(model, weights=model.weights.with_dead_times(np.array(samples)))
    states = changed.plant.init(model.plant.output(model.profile.states))
    return replace(changed, profile=replace(model.profile, states=states))


def inputs(model, steps):
    return model.profile.u_mean + 0.1 * np.ptp(model.profile.u_range, axis=0) * white((steps, model.nu))


def compiled(model, folder):
    model.export_c(folder / "my plant.c")
    flags = ["-std=c99", "-pedantic", "-Wall", "-Werror", "-shared", "-fPIC"]
    subprocess.run(["cc", *flags, "my plant.c", "-o", "plant.so", "-lm"], cwd=folder, check=True)
    library = ctypes.CDLL(str(folder / "plant.so"))
    return lambda name, *arrays: getattr(library, f"my_plant_{name}")(*[a.ctypes for a in arrays])


MODELS = [
    "pendulum",
    "lienard",
    "tanks",
    "slow",
    "ren",
    "koopman",
    "quadratic",
    "own",
    "mechanism",
    "process",
    "grey_box",
]


@needs_cc
@pytest.mark.parametrize("name", MODELS)
def test_the_c_file_simulates_as_the_model_does(request, name, tmp_path):
    model = request.getfixturevalue(name)
    call, u, y0 = compiled(model, tmp_path), inputs(model, 450 if name == "slow" else 30), model.profile.y_mean
    x, y = np.full(model.profile.states.shape[1], np.nan), np.empty((len(u) + 1, model.ny))
    call("rest", x)
    assert_allclose(x, model.plant.init(y0), atol=1e-12)
    if name == "lienard":  # Its hidden state at rest is found by a search.
        assert "_init" not in (tmp_path / "my plant.c").read_text()
    else:
        call("init", x, y0 := y0 + 0.1)
    for k in range(len(y)):
        call("output", x, y[k])
        call("step", x, u[k % len(u)])
    assert_allclose(y, model.simulate(u, y0=y0), atol=1e-6)


def test_dead_time_adds_no_code_and_an_earlier_export_is_replaced(tanks, slow, tmp_path):
    sizes = []
    for model in (tanks, slow):
        model.export_c(tmp_path / "2.c")
        sizes.append((tmp_path / "2.c").stat().st_size)
    assert sizes[1] == pytest.approx(sizes[0], rel=0.05)
    assert "#define MODEL_2_NX 804" in (tmp_path / "2.c").read_text()


def test_what_cannot_be_exported_is_refused(ren, quadratic, tmp_path):
    hidden = replace(ren, controller=Proportional(1.0))
    fine = replace(quadratic.weights, constants=quadratic.weights.constants | {"substeps": np.array(2000)}, traced={})
    for export in (hidden.to_torch, lambda: hidden.export_c(tmp_path / "a.c")):
        with pytest.raises(ValueError, match="feedback"):
            export()
    with pytest.raises(ValueError, match="too many operations"):
        replace(quadratic, weights=fine).export_c(tmp_path / "a.c")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", [name for name in MODELS if name != "slow"])
def test_the_module_simulates_as_the_model_does_and_has_exact_gradients(request, name):
    model = request.getfixturevalue(name)
    module, u, y0 = model.to_torch(), torch.tensor(inputs(model, 4)), torch.tensor(model.profile.y_mean + 0.1)
    start = {name: p.detach() for name, p in module.named_parameters()}
    directions = {name: torch.tensor(white(p.shape, i)) for i, (name, p) in enumerate(start.items())}

    def rollout(x, u, shift):
        params, outputs = {name: p + shift * directions[name] for name, p in start.items()}, []
        for row in u:
            x, y = torch.func.functional_call(module, params, (x, row))
            outputs.append(y)
        return torch.stack(outputs)

    leaves = [leaf.detach().requires_grad_() for leaf in (module.init(y0), u, u.new_zeros(()))]
    assert_allclose(rollout(*leaves).detach(), model.simulate(u, y0=y0)[1:], atol=1e-9)
    assert torch.autograd.gradcheck(rollout, leaves, fast_mode=True)
    assert torch.autograd.grad(rollout(*leaves).sum(), leaves[2])[0] != 0


def test_training_the_module_leaves_the_model_alone(pendulum):
    module, before = pendulum.to_torch().float(), pendulum.weights.flatten(pendulum.weights.params)
    x, u = torch.zeros(3, 2), torch.ones(3, 1)
    first = module(x, u)[1].square().sum()
    first.backward()
    torch.optim.SGD(module.parameters(), 0.1).step()
    assert first.dtype == torch.float32 and module(x, u)[1].square().sum() < first
    assert np.array_equal(pendulum.weights.flatten(pendulum.weights.params), before)
