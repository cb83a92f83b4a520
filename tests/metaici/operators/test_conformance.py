from dataclasses import dataclass

import pytest
import torch
from plants import FirstOrder, Lag, family

import metaici
from metaici import REN, StateSpace
from metaici.learners.checkpoint import stable_name


@pytest.mark.parametrize(
    "operator",
    [StateSpace(), StateSpace(order=3, delay=2, input_features=True), StateSpace(features=0), REN(4, 3), FirstOrder()],
    ids=stable_name,
)
def test_operators_keep_the_contract(operator):
    assert metaici.check_operator(operator, family("Lienard", 1, 2)[0]) is None


class Detached(FirstOrder):
    def build(self, params, constants):
        return Lag(params["pole"].detach(), params["gain"])


@dataclass(frozen=True)
class Mixing(Lag):
    def step(self, x, v):
        return super().step(x, v) + x.mean()


class MixesRows(FirstOrder):
    def build(self, params, constants):
        return Mixing(params["pole"], params["gain"])


class Unseeded(FirstOrder):
    def setup(self, tasks, seed):
        return {"pole": torch.rand(()).item(), "gain": 0.1}, {}


@pytest.mark.parametrize(
    ("operator", "rule"), [(Detached(), "finite differences"), (MixesRows(), "independent"), (Unseeded(), "same seed")]
)
def test_a_broken_operator_is_told_which_rule_it_breaks(operator, rule):
    with pytest.raises(ValueError, match=rule):
        metaici.check_operator(operator, family("Lienard", 1, 2)[0])
