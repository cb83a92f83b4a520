"""What the REN and the Schur-Koopman operator promise for all weights."""

import numpy as np
import pytest
from plants import family, white

import metaici
from metaici import REN, SchurKoopman
from metaici.operators.weights import Weights

PENDULUM = family("Pendulum", 1, 4)[0]
OPERATORS = [REN(4, 3), REN(3, 2, 0.9, biases=True), SchurKoopman(6, 8), SchurKoopman(5, 8, 2, input_map="state")]


def shaken(operator, size, seed):
    first = Weights.first(operator, [PENDULUM], seed)
    return first.at(first.theta + size * np.random.default_rng(seed).normal(size=first.theta.shape))


def claims(weights):
    return {claim.name: claim for claim in weights.operator.certificate(weights.params, weights.constants)}


def outputs(system, y0, inputs):
    states = [system.init(y0)]
    for v in inputs:
        states.append(system.step(states[-1], v))
    return np.array([system.output(x) for x in states])


@pytest.mark.parametrize("operator", OPERATORS, ids=str)
def test_they_keep_the_contract(operator):
    assert metaici.check_operator(operator, PENDULUM) is None


@pytest.mark.parametrize("size", [0.01, 1, 100])
@pytest.mark.parametrize("operator", [REN(), REN(5, 7, 0.9, biases=True)], ids=str)
def test_the_ren_contracts_in_the_metric_of_its_certificate(operator, size):
    for seed in range(10):
        weights, rng = shaken(operator, size, seed), np.random.default_rng(seed)
        metric = claims(weights)["contraction"].constants["metric"]
        a = rng.normal(size=(300, operator.order)) * 10 ** rng.uniform(-2, 2, (300, 1))
        b = a + rng.normal(size=a.shape) * 10 ** rng.uniform(-2, 2, (300, 1))
        for r in rng.normal(size=(3, 300, 1)):  # Later steps lie along the slowest directions.
            before, (a, b) = a - b, (weights.system.step(x, r) for x in (a, b))
            distances = [np.einsum("ni,ij,nj->n", d, metric, d) ** 0.5 for d in (before, a - b)]
            assert np.all(distances[1] < operator.rate * distances[0])


def test_the_ren_solves_its_implicit_equations():
    weights, n, x, r = shaken(REN(4, 3, 0.9), 0.5, 0), 4, white(4), np.array([0.7])
    p, units = weights.params, weights.constants
    h = p["X"].T @ p["X"] + 1e-3 * np.eye(11)
    e, middle, w = (h[:n, :n] + h[-n:, -n:] / 0.81 + p["Y"] - p["Y"].T) / 2, h[n:-n, n:-n], np.zeros(3)
    for _ in range(3):
        w = np.tanh((-h[n:-n, :n] @ x - np.tril(middle, -1) @ w) / (np.diag(middle) / 2))
    following = weights.system.step(x, units["v_offset"] + units["v_scale"] * r)
    assert np.allclose(e @ following, h[-n:, :n] @ x + h[-n:, n:-n] @ w + p["B2"] @ r)
    assert np.allclose(weights.system.output(x), units["y_offset"] + units["y_scale"] * (p["C2"] @ x + p["D21"] @ w))


@pytest.mark.parametrize("size", [0.01, 1, 100, 1e6])
@pytest.mark.parametrize("latent", [2, 7, 32])
def test_the_schur_blocks_stay_within_the_radius(latent, size):
    for seed in range(5):
        weights = shaken(SchurKoopman(latent, 8), size, seed)
        q, t = weights.operator.schur(weights.params)
        blocks = [t[k : k + 2, k : k + 2] for k in range(0, latent, 2)]
        radius = max(np.abs(np.linalg.eigvals(block)).max() for block in blocks)
        assert radius <= 0.99 * (1 + 1e-15)
        assert not t[np.arange(latent)[:, None] // 2 > np.arange(latent) // 2].any()
        assert np.allclose(q @ q.T, np.eye(latent), atol=1e-7)
        assert claims(weights)["latent"].constants["spectral_radius"] == pytest.approx(radius)


def test_schur_koopman_follows_its_equations():
    weights, x, r = shaken(SchurKoopman(5, 8, 2, reconstruction=3), 0.3, 0), PENDULUM[0].y[:7], white((7, 1))
    p, (q, t) = weights.params, weights.operator.schur(weights.params)
    units = {name: np.full_like(c, name.endswith("scale")) for name, c in weights.constants.items()}

    def network(name, a):
        return np.tanh(a @ p[f"{name}0"].T) @ p[f"{name}1"].T

    z = network("encoder", x) @ (q @ t @ q.T).T
    assert np.allclose(weights.operator.build(p, units).step(x, r), network("decoder", z) + r @ p["B"].T)
    miss = z - network("encoder", network("decoder", z))
    assert weights.operator.penalty(p, units, x) == pytest.approx(3 * (miss**2).sum(axis=1).mean())


def test_the_state_dependent_input_map_is_bounded():
    weights = shaken(SchurKoopman(4, 8, input_map="state"), 1.0, 0)
    x, r = white((200, 2)) * np.geomspace(0.1, 1e6, 200)[:, None], np.ones((200, 1))
    gain = (weights.system.step(x, r) - weights.system.step(x, 0 * r)) * weights.constants["v_scale"]
    assert np.all(np.abs(gain) <= np.abs(weights.params["B"][:, 0]) + np.abs(weights.params["V"]).sum(axis=1))
    assert np.ptp(gain, axis=0).min() > 1


def test_certificates_tell_a_proof_from_a_condition():
    assert claims(shaken(REN(3, 2), 0.1, 0))["contraction"].status == "proved"
    koopman = claims(shaken(SchurKoopman(4, 8), 0.1, 0))
    assert (koopman["latent"].status, koopman["contraction"].status) == ("proved", "not proved")


@pytest.mark.parametrize("operator", OPERATORS, ids=str)
@pytest.mark.parametrize(
    "controller",
    [metaici.Gain([0.5, 0.2]), metaici.PID(kp=[[0.5, 0.1]], kd=[[0.01, 0.0]], dt=0.05)],
    ids=["gain", "with memory"],
)
def test_closing_the_loop_around_the_rebuilt_plant_gives_the_loop_back(operator, controller):
    loop, setpoint, y0, r = shaken(operator, 0.05, 1).system, np.array([0.3, 0.0]), white(2), white((30, 1))
    plant = metaici.open_loop(loop, controller, setpoint)
    assert np.allclose(outputs(metaici.close_loop(plant, controller, setpoint), y0, r), outputs(loop, y0, r))
    assert not np.allclose(outputs(plant, y0, r), outputs(loop, y0, r), atol=1e-3)


@pytest.mark.parametrize(
    ("make", "setting"),
    [
        (lambda: REN(rate=1.1), "rate"),
        (lambda: SchurKoopman(radius=1.0), "radius"),
        (lambda: SchurKoopman(layers=1), "layers"),
        (lambda: SchurKoopman(reconstruction=-1), "reconstruction"),
        (lambda: SchurKoopman(input_map="linear"), "input_map"),
        (lambda: metaici.fit(PENDULUM, operator=SchurKoopman(latent=1)), "latent"),
    ],
)
def test_a_bad_setting_is_named(make, setting):
    with pytest.raises(ValueError, match=setting):
        make()
