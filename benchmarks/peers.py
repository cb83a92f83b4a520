"""jax-sysid and deepSI with 2 states and 16 hidden neurons, and otherwise the settings of their READMEs.

Each takes training episodes and returns a `Trained`.
"""

import contextlib
import io
import os
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import scipy.optimize

import metaici
from benchmarks.common import timed
from metaici.estimation.fit import Fit
from metaici.models.acceptance import accept

STATES, NEURONS, WARMUP = 2, 16, 20


class Trained(NamedTuple):
    """predict(episode) is the open-loop y after the first `WARMUP` samples, from which it finds the state."""

    predict: Callable[[metaici.Episode], np.ndarray]
    seconds: float
    compiling: float = 0.0
    drafts: Iterable["Trained"] = ()  # the models that it held on the way

    def fit(self, tests: list[metaici.Episode]) -> float:
        try:
            return float(np.mean([metaici.fit_percent(test.y[WARMUP:], self.predict(test)) for test in tests]))
        except (metaici.FitError, TypeError):  # A draft may be refused, or have no open-loop run.
            return -np.inf


def ours(train: list[metaici.Episode], seed: int) -> Trained:
    """Its drafts are the results of each run of Levenberg-Marquardt."""
    operator, minimise, found = metaici.StateSpace(STATES, NEURONS, delay=0, input_features=False), Fit.minimise, []

    def noted(*arguments: Any, **keywords: Any) -> Fit:
        fit = minimise(*arguments, **keywords)
        found.append((fit.result, time.perf_counter() - start))
        return fit

    def predictor(model: Callable[[], metaici.Model]) -> Callable[[metaici.Episode], np.ndarray]:
        return lambda episode: model().evaluate(episode, warmup=WARMUP).runs[0].y_open_loop

    with mock.patch.object(Fit, "minimise", noted):
        start = time.perf_counter()
        model, seconds = timed(metaici.fit, train, operator=operator, seed=seed, progress=False)
    drafts = [Trained(predictor(cache(partial(accept, metaici.Model, w, train))), when) for w, when in found]
    return Trained(predictor(lambda: model), seconds, drafts=drafts)


def jax_sysid(
    train: list[metaici.Episode],
    seed: int,
    states: int = STATES,
    cpu: float | None = None,
    warmup: int = WARMUP,
    direct: bool = False,
) -> Trained:
    """A residual network, with 1000 steps of Adam and 1000 of L-BFGS, or as many as take `cpu` seconds.

    Compiling is timed by a run of one step each. With `direct`, y[k] has a linear term in u[k].
    """
    import jax
    from jax_sysid.models import Model

    rng, ny, nu = np.random.default_rng(seed), train[0].ny, train[0].nu
    y, u = ([getattr(e, name)[: e.steps] for e in train] for name in "yu")
    (y_mean, y_std), (u_mean, u_std) = ((np.vstack(a).mean(axis=0), np.vstack(a).std(axis=0)) for a in (y, u))
    first = [0.5 * np.eye(states), np.zeros(NEURONS), np.zeros(states)]
    sizes = [(0.1, states, nu), (0.1, ny, states), (0.1, NEURONS, states), (0.5, NEURONS, nu), (0.5, states, NEURONS)]
    first += [size * rng.normal(size=shape) for size, *shape in sizes] + [np.zeros((ny, nu))]

    def advance(x, v, params):
        a, inner_bias, outer_bias, b, _, from_state, from_input, out, _ = params
        return a @ x + b @ v + out @ jax.nn.sigmoid(from_state @ x + from_input @ v + inner_bias) + outer_bias

    def output(x, v, params):
        return params[4] @ x + direct * params[8] @ v

    def trained(steps: int) -> Model:
        model = Model(states, ny, nu, state_fcn=jax.jit(advance), output_fcn=jax.jit(output))
        model.init(params=first)
        model.loss(rho_x0=1e-4, rho_th=1e-4)
        model.optimization(adam_epochs=steps, lbfgs_epochs=steps, iprint=-1)
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            model.fit([(a - y_mean) / y_std for a in y], [(a - u_mean) / u_std for a in u])
        return model

    trained(1)
    start, compiling, steps = time.process_time(), timed(trained, 1)[1], 1000
    if cpu is not None:
        trial, middle = int(np.clip(2e6 // sum(map(len, y)), 10, 1000)), time.process_time()
        trained(trial)
        steps = max(1, round(trial * cpu / max(time.process_time() + start - 2 * middle, 0.1)))
    model, seconds = timed(trained, steps)

    @jax.jit
    def simulate(x0, v):
        return jax.lax.scan(lambda x, row: (advance(x, row, model.params), output(x, row, model.params)), x0, v)[1]

    def predict(episode: metaici.Episode) -> np.ndarray:
        v = (np.vstack([episode.u, np.zeros(nu)])[: len(episode.y)] - u_mean) / u_std
        start = (episode.y[:warmup] - y_mean) / y_std
        x0 = scipy.optimize.least_squares(lambda x: np.ravel(simulate(x, v[:warmup]) - start), np.zeros(states)).x
        return y_mean + y_std * np.array(simulate(x0, v))[warmup:]

    return Trained(predict, seconds - compiling, compiling)


def deepsi(train: list[metaici.Episode], seed: int) -> Trained:
    """SUBNET, with 10,000 steps of Adam and a tenth of the data to validate. The time is that to its best step."""
    import deepSI as dsi
    import torch
    from deepSI.networks import MLP_res_net

    def record(episode: metaici.Episode) -> dsi.Input_output_data:
        return dsi.Input_output_data(u=np.append(episode.u, 0)[: len(episode.y)], y=episode.y[:, 0].copy())

    torch.manual_seed(seed)
    cut = len(train[0]) * 9 // 10
    *parts, validation = map(record, train if len(train) > 1 else [train[0][:cut], train[0][cut:]])
    nu, ny, norm = dsi.get_nu_ny_and_auto_norm(parts)
    size = {"n_hidden_layers": 1, "n_hidden_nodes": NEURONS}
    f, h = norm.f(MLP_res_net([STATES, nu], STATES, **size)), norm.h(MLP_res_net(STATES, ny, **size))
    model = dsi.SUBNET(nu, ny, norm, nx=STATES, nb=WARMUP, na=WARMUP, f=f, h=h)
    with (
        tempfile.TemporaryDirectory() as home,
        mock.patch.dict(os.environ, HOME=home),  # It keeps checkpoints there.
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        log, seconds = timed(dsi.fit, model, parts, validation, n_its=10_000, T=20, batch_size=256, val_freq=100)
    share = max(1, np.argmin(log["NRMS_val"])) / (len(log["NRMS_val"]) - 1)
    return Trained(lambda episode: model.simulate(record(episode)).y[WARMUP:, None], share * seconds)
