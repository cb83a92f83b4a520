"""The candidate terms of a model, and how their coefficients depend on parameters."""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement
from math import comb
from typing import Any

import numpy as np
import scipy.sparse

from closedloop_envs.checks import count

DEGREES = {"linear": 1, "quadratic": 2, "cubic": 3, "quartic": 4, "quintic": 5}
FUNCTIONS = {"sin": np.sin, "cos": np.cos, "tanh": np.tanh}
# The constant, linear, quadratic, richer and input terms.
BLOCKS = ("c", "A", "H", "G", "B")


@dataclass(frozen=True, eq=False)
class Library:
    """The candidate terms of a model dx/dt = Theta spread(mu) terms(x, u): 1, x, x_i x_j, richer terms and u.

    products: for each block, the functions of the parameters that multiply it. Each is a product of entries
        of (mu - offset) / scale, listed by index, so () is 1. A block with none is left out of the model.
    """

    order: int
    inputs: int
    degree: int
    functions: tuple[str, ...]
    products: dict[str, list[tuple[int, ...]]]
    offset: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(cls, order: int, inputs: int, terms: Any, constant: bool, dependence: Any, mu: np.ndarray) -> "Library":
        """Build the library from the settings of `fit_reduced` and the (runs, p) parameters mu."""
        names = list(terms) if isinstance(terms, list | tuple) else [terms]
        if not names or not all(isinstance(name, str) and name in DEGREES | FUNCTIONS for name in names):
            raise ValueError(f"terms must be one of {[*DEGREES, *FUNCTIONS]}, or a list of them; got {terms!r}.")
        p = mu.shape[1]
        products: dict[str, list[tuple[int, ...]]] = {name: [()] * (constant or name != "c") for name in BLOCKS}
        if isinstance(dependence, dict):
            offset, products = np.zeros(p), products | _listed_products(dependence, p)
        else:
            offset, polynomial = mu.mean(axis=0), _monomials(p, 0, count("dependence", dependence))
            products = {name: polynomial * len(listed) for name, listed in products.items()}
        scale = np.sqrt(np.mean((mu - offset) ** 2, axis=0))
        degree, functions = max(DEGREES.get(name, 1) for name in names), tuple(n for n in FUNCTIONS if n in names)
        scale = np.where(scale > 1e-12 * np.abs(offset), scale, 1.0)
        return cls(order, inputs, degree, functions, products, offset, scale)

    @cached_property
    def blocks(self) -> dict[str, slice]:
        """The slice of the terms that belongs to each block: c, A, H, G (richer terms) and B."""
        r, pairs = self.order, comb(self.order + 1, 2) * (self.degree > 1)
        richer = comb(r + self.degree, r) - 1 - r - pairs + r * len(self.functions)
        ends = np.cumsum([0, 1, r, pairs, richer, self.inputs], dtype=object)
        return {name: slice(ends[i], ends[i + 1]) for i, name in enumerate(BLOCKS)}

    def count(self, *names: str) -> int:
        """Return the number of columns of Theta in the named blocks, or in all of them."""
        sizes = {name: (part.stop - part.start) * len(self.products[name]) for name, part in self.blocks.items()}
        return sum(sizes[name] for name in names or BLOCKS)

    @cached_property
    def columns(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Three arrays that give each column of Theta its block's name, its product of parameters, and its term."""
        found = [
            (name, k, term)
            for name, part in self.blocks.items()
            for k in range(len(self.products[name]))
            for term in range(part.start, part.stop)
        ]
        names, products, terms = map(np.array, zip(*found, strict=True))
        return names, products, terms

    @cached_property
    def _factors(self) -> list[np.ndarray]:
        return [np.array(_monomials(self.order, d, d)).T for d in range(1, self.degree + 1)]

    def terms(self, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        """Return the (..., terms) values of the terms at the (..., order) states and the (..., inputs) inputs."""
        powers = [x[..., factors].prod(axis=-2) for factors in self._factors]
        return np.concatenate([np.ones_like(x[..., :1]), *powers, *(FUNCTIONS[f](x) for f in self.functions), u], -1)

    def slopes(self, x: np.ndarray) -> np.ndarray:
        """Return the (terms, order) derivatives of the linear and quadratic terms at one state x."""
        eye, result = np.eye(self.order), np.zeros((self.blocks["B"].stop, self.order))
        result[self.blocks["A"]] = eye
        if self.degree > 1:
            j, k = self._factors[1]
            result[self.blocks["H"]] = eye[j] * x[k, None] + eye[k] * x[j, None]
        return result

    def weights(self, name: str, mu: np.ndarray) -> np.ndarray:
        """Return the values at mu of the functions of the parameters that multiply the block `name`."""
        scaled = (mu - self.offset) / self.scale
        return np.array([scaled[list(product)].prod() for product in self.products[name]])

    def spread(self, mu: np.ndarray) -> scipy.sparse.csr_array:
        """Return the sparse (columns, terms) matrix that turns Theta into the terms' coefficients at
        the parameters mu.
        """
        weights = [np.repeat(self.weights(name, mu), part.stop - part.start) for name, part in self.blocks.items()]
        terms = self.columns[2]
        shape = (len(terms), self.blocks["B"].stop)
        return scipy.sparse.csr_array((np.concatenate(weights), terms, np.arange(len(terms) + 1)), shape=shape)

    def regressors(self, terms: np.ndarray, mu: np.ndarray) -> np.ndarray:
        """Return the (..., columns) regressors that Theta multiplies, from the terms' values and the parameters mu."""
        return terms[..., self.columns[2]] * self.spread(mu).data

    def names(self, states: list[str]) -> list[str]:
        """Return the name of each term, such as "x1 x3", given the states' names.

        The constant's is the empty string.
        """
        powers = [
            " ".join(states[i] + (f"^{m.count(i)}" if m.count(i) > 1 else "") for i in sorted(set(m)))
            for m in _monomials(self.order, 0, self.degree)
        ]
        functions = [f"{function}({state})" for function in self.functions for state in states]
        return [*powers, *functions, *(f"u{j + 1}" for j in range(self.inputs))]


def _monomials(size: int, lowest: int, highest: int) -> list[tuple[int, ...]]:
    return [m for degree in range(lowest, highest + 1) for m in combinations_with_replacement(range(size), degree)]


def _listed_products(dependence: dict[str, Any], p: int) -> dict[str, list[tuple[int, ...]]]:
    problem = (
        f"dependence must map some of {BLOCKS} to lists of tuples of parameter indices below {p}, such as "
        f"{{'A': [(), (0,), (0, 0)]}} for 1, mu[0] and mu[0]^2; got {dependence!r}."
    )
    try:
        products = {name: [tuple(product) for product in listed] for name, listed in dependence.items()}
    except TypeError as error:
        raise ValueError(problem) from error
    indices = [i for listed in products.values() for product in listed for i in product]
    if not set(products) <= set(BLOCKS) or not all(i in range(p) for i in indices) or not products.get("A", True):
        raise ValueError(problem)
    return {name: [tuple(map(int, product)) for product in listed] for name, listed in products.items()}
