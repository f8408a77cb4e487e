"""Written formats in models."""

import copy
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import fpjit
import fpjit.torch

pick4 = fpjit.define(Path(__file__).parents[2] / "examples" / "pick4.fpir")


def tiny_llama():
    torch.manual_seed(1)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 50}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


@pytest.mark.parametrize("spec", [pick4, "lut_b"])
@torch.no_grad()
def test_a_model_rounds_packs_and_comes_back(spec, tmp_path):
    tokens, rounded = torch.arange(9)[None], tiny_llama()
    packed = copy.deepcopy(rounded)
    fpjit.torch.convert(rounded, weights=spec, also="*embed*", quiet=True)
    fpjit.torch.pack(packed, weights=spec, also="*embed*", quiet=True)
    logits = packed(tokens).logits
    torch.testing.assert_close(logits, rounded(tokens).logits)
    assert not torch.allclose(logits, tiny_llama()(tokens).logits, atol=1e-4)
    assert "model.layers.0.mlp.up_proj.weight.planes.codes" in packed.state_dict()

    packed.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(loaded(tokens).logits, logits)


def test_training_passes_the_gradient_straight_through():
    layer, x = nn.Sequential(nn.Linear(32, 4, bias=False)), torch.randn(3, 32)
    fpjit.torch.convert(layer, weights=pick4, activations=pick4, quiet=True)
    layer(x).sum().backward()
    torch.testing.assert_close(layer[0].weight.grad, fpjit.simulate(x, pick4).sum(0).expand(4, 32))
    with pytest.raises(ValueError, match="one fixed grid"):
        fpjit.torch.FakeQuantize(pick4, gradient="dge")


@torch.no_grad()
def test_a_cache_holds_one():
    model, tokens = tiny_llama(), torch.arange(9)[None]
    caches = [fpjit.torch.PackedCache(pick4) for _ in range(2)]
    together = model(tokens, past_key_values=caches[0]).logits
    model(tokens[:, :8], past_key_values=caches[1])
    last = model(tokens[:, 8:], past_key_values=caches[1]).logits
    torch.testing.assert_close(last, together[:, 8:], atol=1e-4, rtol=0)
