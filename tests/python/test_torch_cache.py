"""fpjit.torch.PackedCache, against transformers' own cache on rounded keys and values."""

import pytest
import torch
import transformers

import fpjit
import fpjit.torch

SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3}
PROMPT = torch.arange(3, 23).view(2, 10)


class RoundingCache(transformers.DynamicCache):
    def update(self, keys, values, *more, **options):
        rounded = fpjit.simulate(keys, "mxfp6"), fpjit.simulate(values, "int3:block=row")
        return super().update(*rounded, *more, **options)


def generate(model, cache, prompt=PROMPT, **options):
    options |= {"max_new_tokens": 8, "return_dict_in_generate": True, "output_logits": True}
    mask = torch.ones_like(prompt)
    found = model.generate(prompt, attention_mask=mask, past_key_values=cache, **options)
    return torch.stack(found.logits)


@pytest.mark.parametrize(
    ("name", "sizes", "options"),
    [
        ("Llama", {}, {}),
        ("Llama", {}, {"num_beams": 3}),
        ("Llama", {}, {"prompt_lookup_num_tokens": 3, "prompt": PROMPT[:1].repeat(1, 2)}),
        ("Mistral", {"sliding_window": 6}, {}),
    ],
)
def test_attention_sees_the_rounded_keys_and_values(name, sizes, options):
    torch.manual_seed(1)
    config = getattr(transformers, f"{name}Config")(**SIZES, **sizes, eos_token_id=None)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    expected = generate(model, RoundingCache(config=config), **options)
    for given in (None, config):
        cache = fpjit.torch.PackedCache("mxfp6", "int3:block=row", config=given)
        torch.testing.assert_close(generate(model, cache, **options), expected, atol=1e-4, rtol=0)
    assert not torch.allclose(generate(model, None, **options)[:2], expected[:2], atol=0.01)


@pytest.mark.parametrize(
    ("spec", "group", "bits"),
    [
        ("mxfp4", 1, 4.25),
        ("int4:block=8x1,scale=f16", 8, 6),
        ("nvfp4", 32, 4.51),
        ("int4:block=col", 32, 4.25),
    ],
)
def test_tokens_are_packed_once_their_group_is_whole(spec, group, bits):
    torch.manual_seed(1)
    x, cache = torch.randn(2, 2, 67, 32), fpjit.torch.PackedCache(spec)
    for token in x.split(1, -2):
        keys, _ = cache.update(token, token, 0)
    whole = 67 // group * group
    groups = [fpjit.simulate(part, spec) for part in x[..., :whole, :].split(group, -2)]
    assert torch.equal(keys, torch.cat([*groups, x[..., whole:, :]], -2))
    assert cache.nbytes == pytest.approx(2 * 128 * (whole * bits / 8 + (67 - whole) * 4), rel=0.002)

    cache.batch_repeat_interleave(2)
    cache.reorder_cache(torch.tensor([3, 0]))
    for length in (66, 41, 32, 5, 0):
        cache.crop(length - cache.get_seq_length())
        assert torch.equal(cache.layers[0].keys, keys.flip(0)[..., :length, :])
    cache.reset()
    assert (cache.get_seq_length(), cache.nbytes) == (0, 0)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="needs a seed"):
        fpjit.torch.PackedCache("mxfp4:round=stochastic")
    with pytest.raises(ValueError, match="no layer of plain attention"):
        fpjit.torch.PackedCache("mxfp4", config=transformers.MambaConfig())
    x = torch.ones(1, 1, 1, 32, requires_grad=True)
    with pytest.raises(ValueError, match="passes no gradient"):
        fpjit.torch.PackedCache("mxfp4").update(x, x, 0)
