"""The terms that a `Sparse` plant may gain next: a term that it has, with one factor more or one factor changed."""

from itertools import combinations_with_replacement

from metaici.operators.contract import Arrays
from metaici.operators.factors import UNIT_STARTS, factors_of, is_unit, parse, product
from metaici.operators.sparse import KINETIC, Sparse, Term

# The most factors of a term, and the most that may depend on the inputs or on the rates.
MOST_FACTORS, MOST_OF_A_KIND = 4, {"u": 2, "v": 3}
# An output may be an angle in radians if its spread lies in this range.
ANGLE_SPREADS = (0.01, 30.0)
# Each sample of an input's further dead time is one more state of the filter.
LONGEST_WAIT = 16
# How many tanh units of all the variables together are offered.
RIDGE_UNITS = 12


def variables(operator: Sparse, constants: Arrays) -> list[str]:
    """List the plant's states and inputs, with only those earlier inputs that some term has."""
    ny, nu = len(constants["y_scale"]), len(constants["v_scale"])
    states = [name for name in operator.state_names(ny, nu) if "@" not in name or name in operator.variables]
    return list(dict.fromkeys([*states, *(f"u{i}" for i in range(nu))]))


def earlier_inputs(operator: Sparse, constants: Arrays, longest: int) -> list[Term]:
    """List each input at each further dead time up to `longest`, as a term of each equation."""
    names = [
        f"u{i}@{age}" for i in range(len(constants["v_scale"])) for age in range(1, 1 + min(longest, LONGEST_WAIT))
    ]
    return [(number, name) for number in range(len(operator.equations or ())) for name in names]


def linear_terms(operator: Sparse, constants: Arrays, equation: int) -> list[Term]:
    """List the constant and the linear terms of an equation. A hidden state that adds to it is left out."""
    listed = [(equation, term) for term in ("1", *variables(operator, constants))]
    return [term for term in listed if term not in fixed_terms(operator)]


def fixed_terms(operator: Sparse) -> set[Term]:
    """Return each hidden state as a term of the equation to which it adds anyway, with a fixed coefficient."""
    return {(number, f"h{j}") for j, number in enumerate(operator.hidden)}


def trigonometric_factors(constants: Arrays) -> list[str]:
    """List the sine and the cosine of each output that may be an angle."""
    angles = [i for i, spread in enumerate(constants["y_scale"]) if ANGLE_SPREADS[0] < spread < ANGLE_SPREADS[1]]
    return [f"{function}(y{i})" for i in angles for function in ("sin", "cos")]


def fixed_factors(operator: Sparse, constants: Arrays) -> list[str]:
    """List the factors that have no weights of their own, and squares, with and without their sign."""
    names, positive = variables(operator, constants), constants["y_least"] > 0
    magnitudes = [
        f"abs({name})*{name}" for name in names if name[0] == "v" or (name[0] == "y" and not positive[int(name[1:])])
    ]
    powers = [f"{function}(y{i})" for i in positive.nonzero()[0] for function in ("sqrt", "inverse")]
    return [*names, *trigonometric_factors(constants), *magnitudes, *powers, *(f"{name}*{name}" for name in names)]


def tanh_units(operator: Sparse, constants: Arrays) -> list[str]:
    """List units of each variable alone, which are steps, saturations and bends, and units of all the variables."""
    names = variables(operator, constants)
    alone = [f"tanh{number}({name})" for name in names for number in range(len(UNIT_STARTS))]
    return alone + [f"tanh{len(UNIT_STARTS) + number}({','.join(names)})" for number in range(RIDGE_UNITS)]


def neighbours(operator: Sparse, constants: Arrays, factors: list[str], chosen: list[Term]) -> list[Term]:
    """List the products of one of these factors with a chosen term, with a part of one, or with a variable."""
    found: list[Term] = []
    names, joints = variables(operator, constants), range(len(constants["y_scale"]))
    for number in range(len(operator.equations or ())):
        parents = _parents(chosen, number) | {(name,) for name in names} | {()}
        products = {product(*parent, *factors_of(factor)) for parent in parents for factor in factors} | {"1"}
        allowed = {term for _, term in linear_terms(operator, constants, number)}
        found += [
            (number, term) for term in sorted(products) if _is_modest(term) and (term in allowed or term not in names)
        ]
    # Dry friction is offered from the start, or high powers of the rate would imitate it within the data.
    found += [(joint, f"tanh0(v{joint})") for joint in joints if operator.rates]
    if operator.kinetic:
        shapes = [*(f"y{i}" for i in joints), *trigonometric_factors(constants)]
        pairs = {(f"v{a}", f"v{b}") for a, b in combinations_with_replacement(joints, 2)}
        parents = {parent for parent in _parents(chosen, KINETIC) if sum(factor[0] == "v" for factor in parent) == 2}
        products = {product(*parent, *shape) for parent in parents | pairs for shape in [(), *zip(shapes)]}
        found += [(KINETIC, term) for term in sorted(products - {"v0*v0"}) if term.count("*") < MOST_FACTORS]
    return list(dict.fromkeys(sorted(found)))


def plainer_terms(term: Term) -> list[Term]:
    """List the plain products that a term with functions may be standing in for.

    Over a small range a sine or a root is nearly its variable, and a cosine or an inverse is nearly a constant. So each
    sine and root becomes its variable, the other two are left out, and then any one more factor may be left out.
    """
    (number, name), kept = term, []
    for factor in factors_of(name):
        function, (variable, *_) = parse(factor)
        kept += [variable] if function in ("sin", "sqrt") else [] if function in ("cos", "inverse") else [factor]
    if number == KINETIC or kept == factors_of(name):
        return []
    products = {product(*kept[:i], *kept[i + 1 :]) for i in range(len(kept) + 1)}
    return [(number, each) for each in sorted(products) if _is_modest(each)]


def _parents(chosen: list[Term], equation: int) -> set[tuple[str, ...]]:
    """Return the factors of each chosen term of an equation, and those with any one left out."""
    listed = [factors_of(term) for number, term in chosen if number == equation]
    return {(*factors[:i], *factors[i + 1 :]) for factors in listed for i in range(len(factors) + 1)}


def _is_modest(term: str) -> bool:
    factors = factors_of(term)
    kinds = [parse(factor)[1][0][0] for factor in factors]
    few = len(factors) <= MOST_FACTORS and sum(map(is_unit, factors)) <= 1
    # In physical laws a magnitude comes with the signal itself, as in the drag v |v|.
    paired = all(factor[4:-1] in factors for factor in factors if factor.startswith("abs"))
    return few and paired and all(kinds.count(kind) <= most for kind, most in MOST_OF_A_KIND.items())
