"""Pickles name only what is public."""

import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import fpjit
import fpjit.torch

X = np.float32([[1, 2], [3, 6]])


class Strict(pickle.Unpickler):
    def find_class(self, module, name):
        if module.startswith("fpjit"):
            assert (
                name.split(".")[0] in {"fpjit": fpjit, "fpjit.torch": fpjit.torch}[module].__all__
            )
        return super().find_class(module, name)


def through_pickle(value, protocol):
    return Strict(io.BytesIO(pickle.dumps(value, protocol))).load()


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_the_packages_objects(protocol):
    q, batch = fpjit.quantize(torch.tensor(X), "mxfp4"), fpjit.quantize([X], "mxfp4")
    assert torch.equal(fpjit.dequantize(through_pickle(q, protocol)), torch.tensor(X))
    assert (np.eye(2) @ through_pickle(batch.mT, protocol)).tolist() == [X.T.tolist()]
    kernel = fpjit.compile("%x = input f32\n%y = neg %x\noutput %y")
    assert through_pickle(kernel, protocol)(x=X).tolist() == (-X).tolist()
    assert through_pickle(fpjit.ScalingState("e4m3", window=3), protocol).window == 3
    values = [q.spec, fpjit.quantize, fpjit.plot("e2m1"), fpjit.sweep(X, "e2m1").front]
    assert through_pickle(values, protocol) == values


@pytest.mark.parametrize("protocol", [2, 5])
def test_models(protocol):
    model, x = nn.Sequential(nn.Linear(2, 4), Conv1D(4, 4), nn.Linear(4, 3)), torch.tensor(X)
    state = fpjit.ScalingState("e4m3:round=stochastic")
    fpjit.torch.pack(fpjit.torch.convert(model, weights="mxfp4", activations=state), skip="[01]")
    assert torch.equal(through_pickle(model, protocol)(x), model(x))


def test_calibration():
    model, x = nn.Sequential(nn.Linear(2, 4)), torch.tensor(X)
    fpjit.torch.convert(model, weights="int3:block=row", calibration=[x])
    assert torch.equal(through_pickle(model, 5)(x), model(x))
    codes = fpjit.quantize(X, "int3", feedback=(feedback := fpjit.Feedback(X.T @ X))).codes
    assert (fpjit.quantize(X, "int3", feedback=through_pickle(feedback, 5)).codes == codes).all()
