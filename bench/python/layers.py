"""What a packed layer costs in PyTorch: one call, and transformers' generate beside f32.

usage: layers.py [FILTER]

It downloads SmolLM2. The models take turns, each with a prompt of 16 tokens and 64 new ones.
"""

import copy
import statistics
import timeit

import torch
import transformers
from torch import nn
from turns import read_filter, timed

import fpjit.torch

CALL_TARGET, ROUNDS, CALLS = 15, 51, 1000
MODELS = {"HuggingFaceTB/SmolLM2-135M-Instruct": 1.15, "HuggingFaceTB/SmolLM2-360M-Instruct": 1.5}
PROMPT_TOKENS, NEW_TOKENS, TURNS = 16, 64, 5


def verdict(is_met):
    return "met" if is_met else "MISSED"


def measure_call(has_bias):
    plain, x = nn.Linear(32, 32, has_bias), torch.randn(1, 1, 32)
    packed = fpjit.torch.pack(plain, weights="mxfp4", quiet=True)
    timers = [timeit.Timer("layer(x)", globals={"layer": each, "x": x}) for each in (packed, plain)]
    rounds = [[1e6 * timer.timeit(CALLS) / CALLS for timer in timers] for _ in range(ROUNDS)]
    ours, theirs = (statistics.median(times) for times in zip(*rounds, strict=True))
    print(
        f"A packed layer's call, 32 x 32 {'with' if has_bias else 'without'} a bias: {ours:.1f} us,"
        f" and nn.Linear's {theirs:.1f} us; must be under {CALL_TARGET}, "
        + verdict(ours < CALL_TARGET)
    )


def measure_generation(name, target):
    plain = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    packed = fpjit.torch.pack(copy.deepcopy(plain), weights="mxfp4", quiet=True)
    prompt = torch.randint(plain.config.vocab_size, (1, PROMPT_TOKENS))
    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    options["attention_mask"] = torch.ones_like(prompt)
    seconds = {packed: [], plain: []}
    for _ in range(1 + TURNS):  # The first compiles.
        for model, times in seconds.items():
            timed(lambda model=model: model.generate(prompt, **options), times)
    ours, theirs = (NEW_TOKENS / statistics.median(times[1:]) for times in seconds.values())
    print(
        f"{name} on {torch.get_num_threads()} threads: {ours:.1f} tokens/s in MXFP4 and "
        f"{theirs:.1f} in f32, or {ours / theirs:.2f}x; must reach {target}, "
        + verdict(ours / theirs >= target),
        flush=True,
    )


def main(wanted):
    torch.manual_seed(1)
    transformers.logging.disable_progress_bar()
    if wanted in "a packed layer's call":
        with torch.no_grad():
            measure_call(has_bias=False)
            measure_call(has_bias=True)
    for name, target in MODELS.items():
        if wanted in f"generate {name}".lower():
            measure_generation(name, target)


if __name__ == "__main__":
    main(read_filter(__doc__))
