import numpy as np
import pytest
from numpy.testing import assert_allclose

from metaici.reduced import pod


def snapshots(rows, n, values, seed=0):
    rng = np.random.default_rng(seed)
    left, right = (np.linalg.qr(rng.normal(size=(size, len(values))))[0] for size in (rows, n))
    return left * values @ right.T, right


@pytest.mark.parametrize("shape", [(80, 30), (30, 80), (700, 900)], ids=["tall", "wide", "randomised"])
def test_modes_are_the_leading_singular_vectors(shape):
    values = 0.8 ** np.arange(30)
    data, vectors = snapshots(*shape, values)
    basis = pod([data[:10], data[10:]], rank=5)
    assert_allclose(np.abs(basis.modes.T @ vectors[:, :5]), np.eye(5), atol=1e-8)
    assert_allclose(basis.energy, values[:5] ** 2 / np.sum(values**2))
    assert np.array_equal(basis.modes, pod([data], rank=5).modes)


@pytest.mark.parametrize("shape", [(200, 150), (700, 900)])
@pytest.mark.parametrize("energy", [0.5, 0.9999])
def test_energy_keeps_the_fewest_modes_that_hold_it(shape, energy):
    basis = pod([snapshots(*shape, 0.93 ** np.arange(120))[0]], energy=energy)
    assert basis.energy[:-1].sum() < energy <= basis.energy.sum()


def test_centring_spends_no_mode_on_the_offset_and_leaves_the_data_alone():
    data = snapshots(50, 20, np.array([3.0, 1.0]))[0] + np.arange(20)
    kept = data.copy()
    for centre in (True, np.arange(20)):
        basis = pod([data], rank=2, centre=centre)
        assert_allclose(basis.lift(basis.project(data)), kept, atol=1e-12)


def test_the_default_rank_leaves_out_noise():
    t, rng = np.linspace(0, 10, 500)[:, None], np.random.default_rng(0)
    data = np.sin(t * [1, 2, 3]) @ rng.normal(size=(3, 40)) + 0.1 * rng.normal(size=(500, 40))
    assert pod([data]).rank == 3


def test_a_few_states_are_kept_as_they_are_whatever_their_units():
    assert np.array_equal(pod([np.random.default_rng(0).normal(size=(20, 3)) * [1e-9, 1, 1e9]]).modes, np.eye(3))


@pytest.mark.parametrize("rank", [3, 20, 21])
def test_a_rank_above_the_datas_is_refused(rank):
    with pytest.raises(ValueError, match="above the data's"):
        pod([snapshots(50, 20, np.array([3.0, 1.0]))[0]], rank=rank)
