"""Mehrotra's predictor-corrector interior-point method, with Nesterov-Todd scaling in second-order cones.

Each step factors one matrix, and solves with it twice: for a direction straight at the optimum, and then for one that
is corrected towards the central path. The caller brings the matrix: `conic_method.py` for any programme, and
`cases/box_dual.py` for the built-in cases. It is poor on a problem that has no optimum, which it cannot recognise.

Mehrotra (1992), "On the implementation of a primal-dual interior point method".
Nesterov and Todd (1997), "Self-scaled barriers and interior-point methods for convex programming".
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from cvxcases._utils.linalg import Array

TO_BOUNDARY = 0.99  # of the longest step: more closes the gap faster, but can stick to the boundary
MOST_CENTRING = 0.9  # of the gap, before cubing: after a poor predictor, the corrector still makes some progress
SHORTEST_STEP = 1e-10  # anything shorter means that the Newton matrix has lost all its digits


def take_predictor_corrector_step(
    pairs: Sequence[ConeVariables], direction: Callable[[float | None, float], float]
) -> float:
    """Move the pairs by one step, and return its length, or 0 if there is none.

    `direction(mu, share)` completes each pair's step towards complementarity `mu`, where None asks for the predictor,
    and removes that `share` of the infeasibility. It returns the inverse of how far the step can go.
    """
    gap = sum(pair.gap() for pair in pairs)
    longest = 1 / max(direction(None, 1.0), 1.0)
    centring = min(sum(pair.gap(longest) for pair in pairs) / gap, MOST_CENTRING) ** 3
    inverse_step = direction(centring * gap / sum(pair.degree for pair in pairs), 1 - centring)
    if not inverse_step * SHORTEST_STEP < 1:
        return 0.0
    step = 1 / max(inverse_step / TO_BOUNDARY, 1.0)
    for pair in pairs:
        pair.move(step)
    return step


class Orthant:
    """Points `s > 0` and their multipliers `z > 0`. A step has `dz = right_side - ratio ds`."""

    ds: Array
    dz: Array

    def __init__(self, s: Array, z: Array) -> None:
        self.s, self.z, self.degree = s, z, s.size

    def prepare(self) -> Array:
        """`ratio`, the part that goes in the Newton matrix."""
        self.ratio = self.z / self.s
        return self.ratio

    def corrector(self, mu: float | None) -> Array | None:
        """What aiming at `mu`, and making up for the predictor's second order, adds to `dz`."""
        self._corrector = None if mu is None else (mu - self.ds * self.dz) / self.s
        return self._corrector

    def right_side(self, mu: float | None) -> Array:
        return -self.z if (corrector := self.corrector(mu)) is None else corrector - self.z

    def complete(self, ds: Array) -> float:
        """Complete the step from `ds`, and return the inverse of how far it can go."""
        self.ds, self.dz = ds, -self.z - self.ratio * ds
        if self._corrector is not None:
            self.dz += self._corrector
        return -float(np.minimum((ds / self.s).min(), (self.dz / self.z).min()))

    def gap(self, step: float = 0.0) -> float:
        if not step:
            return float(np.vdot(self.s, self.z))
        return float(np.vdot(self.s + step * self.ds, self.z + step * self.dz))

    def move(self, step: float) -> None:
        self.s += step * self.ds
        self.z += step * self.dz

    def is_vanishing(self) -> Array:
        """Whether `s` is heading for zero: of a complementary pair, that one shrank faster in the last step."""
        return self.ds / self.s < self.dz / self.z


class SecondOrder:
    """Points with `|s[1:]| < s[0]`, one in each column, and their multipliers. The scaling has `W z = W^-1 s = v`.

    `W^-2 = (2 m m' - J) / eta^2`, where `J` reflects all but the first entry, and `m = J axis`.
    """

    def __init__(self, s: Array, z: Array) -> None:
        self.s, self.z, self.degree = s, z, s[0].size

    @classmethod
    def from_central_path(cls, s: Array, mu: float) -> Self:
        return cls(s, mu * _reflect(s) / _length(s) ** 2)

    def prepare(self) -> tuple[Array, Any]:
        """`m` and `eta^2`."""
        s_length, z_length = _length(self.s), _length(self.z)
        s, z = self.s / s_length, self.z / z_length
        axis = (s + _reflect(z)) / np.sqrt(2 + 2 * _dot(s, z))
        self.mirrored, self.eta = _reflect(axis), np.sqrt(s_length / z_length)
        self.v = self.eta * _boost(axis, self.z)
        self._v_length = _length(self.v)
        return self.mirrored, self.eta**2

    def curvature(self) -> Array:
        """`W^-2` of a single cone, dense."""
        mirrored, scale = self.prepare()
        matrix = np.outer(2 * mirrored, mirrored)
        np.einsum("ii->i", matrix)[:] -= _reflect(np.ones(len(matrix)))
        return matrix / scale

    def right_side(self, mu: float | None) -> Array:
        """The part of `dz` that does not depend on `ds`."""
        self.scaled_sum = -self.v
        if mu is not None:
            # Solve v o x = mu e - ds o dz in the cone's Jordan algebra.
            ds, dz, v = self.scaled_ds, self.scaled_dz, self.v
            target = -(ds[0] * dz + dz[0] * ds)
            target[0] = mu - _dot(ds, dz)
            first = _dot(_reflect(v), target) / self._v_length**2
            x = (target - first * v) / v[0]
            x[0] = first
            self.scaled_sum = x - v
        return self._unscale(self.scaled_sum)

    def complete(self, ds: Array) -> float:
        self.ds, self.scaled_ds = ds, self._unscale(ds)
        self.scaled_dz = self.scaled_sum - self.scaled_ds
        to_centre = _reflect(self.v / self._v_length)
        first, second = (_boost(to_centre, step / self._v_length) for step in (self.scaled_ds, self.scaled_dz))
        return float(np.maximum(excess(first), excess(second)).max())

    def gap(self, step: float = 0.0) -> float:
        if not step:
            return float(np.vdot(self.s, self.z))
        return float(np.vdot(self.v + step * self.scaled_ds, self.v + step * self.scaled_dz))

    def move(self, step: float) -> None:
        self.s, self.z = self.s + step * self.ds, self.z + step * self._unscale(self.scaled_dz)

    def _unscale(self, x: Array) -> Array:
        return _boost(self.mirrored, x) / self.eta


ConeVariables = Orthant | SecondOrder


def excess(x: Array) -> Any:
    """By how much each column is outside the second-order cone."""
    return np.sqrt(_dot(x[1:], x[1:])) - x[0]


def _dot(a: Array, b: Array) -> Any:
    return a @ b if a.ndim == 1 else np.einsum("ij,ij->j", a, b)


def _reflect(x: Array) -> Array:
    reflected = -x
    reflected[0] = x[0]
    return reflected


def _length(x: Array) -> Any:
    rest = np.sqrt(_dot(x[1:], x[1:]))
    return np.sqrt((x[0] - rest) * (x[0] + rest))


def _boost(axis: Array, x: Array) -> Array:
    """The hyperbolic rotation that takes `(1, 0, ..., 0)` to `axis`, applied to `x`."""
    along = _dot(axis[1:], x[1:])
    boosted = x + (x[0] + along / (1 + axis[0])) * axis
    boosted[0] = axis[0] * x[0] + along
    return boosted
