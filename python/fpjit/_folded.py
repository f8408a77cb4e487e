"""A convolution's quantized weight, as a file holds it."""

from typing import Any, NoReturn

from numpy.typing import NDArray

from ._launch import conversion_to_array
from ._place import Shape
from ._qtensor import QTensor, wrap
from ._spec import F32


class FoldedQTensor(QTensor):
    """Its rows are several axes long, so that blocks run over inputs and kernel together.

    Its planes are those of `matrix`. Operations read its decoded values.
    """

    __slots__ = ("_shape",)

    def __init__(self, matrix: QTensor, shape: Shape) -> None:
        self._operand, self._shape = matrix._operand, shape

    def __reduce__(self) -> tuple[Any, ...]:
        return FoldedQTensor, (self.matrix, self._shape)

    @property
    def matrix(self) -> QTensor:
        """The same memory, with a row for each index of the first axis."""
        return wrap(self._operand)

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def mT(self) -> NoReturn:
        raise ValueError(".mT would cut across this tensor's rows: take .matrix.T")

    def to(self, device: Any = None, *, library: str | None = None) -> QTensor:
        return FoldedQTensor(self.matrix.to(device, library=library), self._shape)

    def unpack(self) -> Any:
        return self.matrix.unpack().reshape(self._shape)

    def to_numpy(self) -> NDArray[Any]:
        return self.matrix.to_numpy().reshape(self._shape)

    def to_torch(self) -> Any:
        """Codes that PyTorch keeps in pairs have the shape of the matrix."""
        codes = self.matrix.to_torch()
        return codes.reshape(self._shape) if codes.shape == self.matrix.shape else codes

    def _stored(self, role: str) -> Any:
        return self.matrix._stored(role)

    def _values(self) -> Any:
        layout = self._operand.layout
        [values] = conversion_to_array(layout, None, F32).run(self._operand, None)
        return layout.place.export(values).reshape(self._shape)
