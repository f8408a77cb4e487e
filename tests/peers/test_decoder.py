"""examples/decoder, against transformers and against itself."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import llama_cpp
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

BUILD = Path(os.environ["FPJIT_BUILD"])
EXAMPLE = Path(__file__).parents[2] / "examples" / "decoder"
TOKENS = list(range(1, 500, 7))


def decode(model, tokens, *options, program=BUILD / "example-decoder", threads=2):
    """Gives the prompt's logits and the tokens that follow."""
    words = [program, model, *tokens, "--logits", "logits.npy", "--generate", 6, *options]
    environment = os.environ | {"FPJIT_THREADS": str(threads)}
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, env=environment)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return np.load("logits.npy"), list(map(int, done.stdout.split()))


def check_against_transformers(folder, tokens, path=None):
    found, generated = decode(path or folder, tokens)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        expected = model(torch.tensor([tokens + generated[:-1]])).logits[0].numpy()
    assert np.abs(found - expected[: len(tokens)]).max() < 1e-4 * np.abs(expected).max()
    assert expected[len(tokens) - 1 :].argmax(1).tolist() == generated


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """It has a head of its own, and Llama 3's rotary embedding."""
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    config = LlamaConfig(
        vocab_size=500,
        hidden_size=128,
        intermediate_size=192,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        initializer_range=0.05,
        rope_scaling=rope | {"original_max_position_embeddings": 32},
    )
    torch.manual_seed(1)
    folder = tmp_path_factory.mktemp("small")
    LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", ["SmolLM2-135M", "SmolLM2-360M"])
def test_bf16_weights_give_the_logits_of_transformers(name):
    folder = llama_cpp.download(name)
    tokens = AutoTokenizer.from_pretrained(folder)(llama_cpp.TEXT[:600]).input_ids[:70]
    check_against_transformers(folder, tokens)
    if name.endswith("135M"):
        llama_cpp.write_gguf(folder, "model.gguf")
        check_against_transformers(folder, tokens, "model.gguf")


def test_a_prompt_may_be_longer_than_one_step(small):
    check_against_transformers(small, TOKENS * 4)


@pytest.mark.parametrize(
    ("weights", "activations", "cache"),
    [("q4_0", "int8:block=32", "f16"), ("if4", "mxfp8", "q8_0"), ("nf4", "nvfp4", "nvfp4")],
)
def test_narrow_formats_give_the_same_bits_however_they_run(small, weights, activations, cache):
    options = ("--weights", weights, "--activations", activations, "--cache", cache)
    logits, generated = decode(small, TOKENS, *options)
    exact, _ = decode(small, TOKENS)
    assert 0.01 < np.linalg.norm(logits - exact) / np.linalg.norm(exact) < 0.7
    for threads, more in ((1, ()), (5, ()), (2, ("--singly",))):
        again, following = decode(small, TOKENS, *options, *more, threads=threads)
        assert (again.tobytes(), following) == (logits.tobytes(), generated)


def test_it_is_built_from_an_exported_bundle_alone(small):
    options = ("--weights", "q4_0", "--activations", "int8:block=32", "--cache", "f16")
    target = "x86-64-v3" if os.uname().machine == "x86_64" else "aarch64"
    expected, _ = decode(small, TOKENS[:9], *options)
    decode(small, TOKENS, *options, "--export", target)
    libraries = [shutil.copy(BUILD / f"libfpjit{name}.so.0", ".") for name in ("-files", "")]
    flags = ["-I.", f"-I{EXAMPLE.parents[1]}/include", '-DKERNELS_HEADER="kernels.h"']
    sources = [*EXAMPLE.glob("*.c"), "kernels.o"]
    subprocess.run(["cc", *flags, *sources, *libraries, "-lm", "-Wl,-rpath,$ORIGIN"], check=True)
    found, _ = decode(small, TOKENS[:9], *options, program="./a.out")
    assert found.tobytes() == expected.tobytes()
    with pytest.raises(RuntimeError, match="the bundle has no kernel"):
        decode(small, TOKENS, "--weights", "nf4", program="./a.out")


@pytest.mark.parametrize(
    ("change", "tokens", "saying"),
    [
        ({}, [500], "must be from 0 to 499"),
        ({"model_type": "gpt2"}, [1], "not gpt2"),
        ({"num_hidden_layers": 3}, [1], "lacks the tensor 'model.layers.2"),
        ({"num_hidden_layers": 1}, [1], "no use for the tensor 'model.layers.1"),
        ({"sliding_window": 4}, [1], "no sliding window"),
    ],
)
def test_what_it_cannot_run_is_refused(small, change, tokens, saying):
    config = Path(shutil.copytree(small, "model"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(RuntimeError, match=saying):
        decode("model", tokens)
