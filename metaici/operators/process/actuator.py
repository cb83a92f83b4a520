"""What lies between a controller's output and the plant: a valve that sticks or has play, and a static curve."""

from typing import NamedTuple

from closedloop_envs.arrays import Array, namespace
from metaici._util.wording import plain

# A valve that jumps by more than this share of its band is said to stick. Any other has backlash.
STICKING_SLIP = 0.15


class Valve(NamedTuple):
    """The stem x stays until |u - x| reaches `band`, and then jumps by `slip`, to within band - slip of u.

    With no slip this is backlash. A valve whose `slides` is 1 goes on following u until u turns back (Kano's model).
    One whose `slides` is 0 sticks again at once (He's model).
    """

    band: Array
    slip: Array
    slides: Array

    def move(self, stem: Array, heading: Array, u: Array) -> tuple[Array, Array]:
        """Return the stem's next position, and the direction in which it then slides, which is 0 if it sticks."""
        xp, gap, trail = namespace(u), u - stem, self.band - self.slip
        moves, direction = (abs(gap) >= self.band) | (heading * gap > trail), xp.sign(gap)
        return xp.where(moves, u - direction * trail, stem), xp.where(moves, direction * self.slides, 0 * gap)

    @property
    def kind(self) -> str:
        """Either "stiction" or "backlash"."""
        return "stiction" if self.slip > STICKING_SLIP * self.band else "backlash"

    def __str__(self) -> str:
        if self.kind == "backlash":
            travel = 2 * self.band - self.slip
            return f"The actuator has backlash: after a turn, u travels {plain(travel, 2)} before it follows."
        band, slip = plain(self.band, 2), plain(self.slip, 2)
        return f"The actuator sticks: it holds until u is {band} away, and then jumps by {slip}."


def curve_terms(z: Array, low: Array, high: Array, degree: int) -> list[Array]:
    """Return z, z^2, ... z^degree. Outside the data's range from `low` to `high`, each goes on along its tangent."""
    inside = namespace(z).minimum(namespace(z).maximum(z, low), high)
    return [z, *(inside**k + k * inside ** (k - 1) * (z - inside) for k in range(2, degree + 1))]
