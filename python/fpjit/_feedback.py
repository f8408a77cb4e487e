"""What error feedback needs to know of a layer's inputs."""

import sys
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import _checks
from ._arrays import ArrayLike, locate
from ._foreign import Foreign

# Past this share of the diagonal, the matrix was no sum of outer products.
MOST_DAMPING = 10


class Factors(NamedTuple):
    """Each has a leading axis, for the matrices of a stack."""

    order: NDArray[np.int64]
    factor: Any
    costs: Any  # Of a squared error in each column, once later columns have made up for it.


def library_of(array: Any) -> Any:
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def rotated(moments: Any, length: int) -> Any:
    if len(moments) % length:
        raise ValueError(f"rotate={length} does not divide the row length, {len(moments)}")
    step = np.array([[1, 1], [1, -1]]) / np.sqrt(2)
    matrix = reduce(np.kron, [step] * (length.bit_length() - 1))
    is_numpy = isinstance(moments, np.ndarray)
    matrix = matrix.astype(moments.dtype) if is_numpy else moments.new_tensor(matrix)
    for _ in range(2):
        moments = (moments.reshape(-1, length) @ matrix).reshape(moments.shape).T
    return moments


def factorize(moments: Any, damping: float) -> tuple[Any, Any, Any]:
    """The strongest input goes first. Cholesky's order is the reverse, so no inverse is needed."""
    library, energies = library_of(moments), np.array(moments.diagonal().tolist())
    rising, each = np.argsort(energies, kind="stable").tolist(), list(range(len(energies)))
    places = library.asarray(rising)
    # A layer that saw no input gets the identity, and so is rounded to nearest.
    unit = energies.mean() if energies.any() else 1.0
    while damping <= MOST_DAMPING and (energies >= 0).all():
        damped = moments[places[:, None], places]
        damped /= unit
        damped[each, each] += damping
        try:
            lower = library.linalg.cholesky(damped)
        except library.linalg.LinAlgError:
            damping *= 10
            continue
        pivots = lower.diagonal()
        costs = (pivots * pivots * unit)[np.argsort(rising).tolist()]
        return rising[::-1], library.flip(lower / pivots, (0, 1)).T, costs
    raise ValueError("the second moments are far from positive definite, unlike any x.T @ x")


class Feedback:
    """The second moments of a layer's inputs, x.T @ x, for fpjit.quantize to feed errors back by.

    A stack of matrices takes a stack of moments. They are factorized once, in their own library and
    on their own device, and then serve any spec. `damping` times the diagonal's mean is added to
    the diagonal, so singular moments do no harm.
    """

    def __init__(self, moments: ArrayLike, *, damping: float = 0.01) -> None:
        place, array = locate(moments, "the second moments")
        if isinstance(place, Foreign):
            array = np.from_dlpack(moments)
        if array.ndim not in (2, 3) or array.shape[-1] != array.shape[-2]:
            raise ValueError(
                "the second moments must be a square matrix or a stack of those, but their shape "
                f"is {tuple(array.shape)}"
            )
        if not library_of(array).isfinite(array).all():
            raise ValueError("the second moments hold a NaN or an infinity")
        self._damping = _checks.positive(damping, "damping")
        if self._damping > MOST_DAMPING:
            raise ValueError(f"damping must be at most {MOST_DAMPING}, but it is {damping}")
        self._moments = array if array.ndim == 3 else array[None]
        self._by_rotation: dict[int, Factors] = {}

    def __repr__(self) -> str:
        return f"<fpjit.Feedback for {self._moments.shape[-1]} inputs>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_by_rotation": {}}

    def _factors(self, rotation: int = 1) -> Factors:
        if rotation not in self._by_rotation:
            library, found = library_of(self._moments), []
            for matrix in self._moments:
                is_wide = matrix.dtype == library.float64
                wide = matrix if is_wide else library.asarray(matrix, dtype=library.float32)
                order, *arrays = factorize(
                    rotated(wide, rotation) if rotation > 1 else wide, self._damping
                )
                found.append([order, *(library.asarray(x, dtype=library.float32) for x in arrays)])
            orders, factors, costs = zip(*found, strict=True)
            self._by_rotation[rotation] = Factors(
                np.array(orders, np.int64), library.stack(factors), library.stack(costs)
            )
        return self._by_rotation[rotation]
