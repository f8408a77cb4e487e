"""Blocks run along a layer's inputs. So a weight is rounded with a row for each output."""

import torch
from torch import Tensor

from .._classify import is_convolution, is_turned
from .._place import Shape


def by_outputs(weight: Tensor, layer: int) -> Tensor:
    rows = weight.flatten(1) if is_convolution(layer) else weight
    return rows.mT if is_turned(layer) else rows


def shape_by_outputs(shape: Shape, layer: int) -> Shape:
    return tuple(by_outputs(torch.empty(shape, device="meta"), layer).shape)


def as_stored(rows: Tensor, layer: int, shape: Shape) -> Tensor:
    return (rows.mT if is_turned(layer) else rows).reshape(shape)
