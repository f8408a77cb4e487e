"""Runs the examples for PyTorch at a small size."""

import math
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

EXAMPLES = Path(__file__).parents[2] / "examples"
TEXT = "A café sells 3 kinds of tea.\nThe first is green,\nand the other two are not.\n"
NOVEL = "e2m2:block=32,scale=bf16"


@pytest.fixture
def run(monkeypatch, capsys):
    def table(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:]]
        return {name: [float(figure) for figure in figures] for name, *figures in rows}

    return table


@pytest.fixture(scope="module")
def tiny_gpt2(tmp_path_factory):
    """A folder with random weights, and a token for each byte."""
    folder, symbols = tmp_path_factory.mktemp("gpt2"), ["<|endoftext|>", *ByteLevel.alphabet()]
    vocabulary = {symbol: index for index, symbol in enumerate(sorted(symbols))}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    sizes = {"vocab_size": 257, "n_positions": 32, "n_embd": 32, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, initializer_range=0.2)
    torch.manual_seed(1)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


@pytest.fixture
def run_gpt2(run, tiny_gpt2, tmp_path):
    def table(data, *more):
        (tmp_path / "text.txt").write_bytes(data)
        quick = ["--formats", "mxfp4", NOVEL, "--new-tokens", 3, "--rounds", 1]
        return run("gpt2.py", tmp_path / "text.txt", "--model", tiny_gpt2, *quick, *more)

    return table


def test_gpt2_reports_each_format(run_gpt2, tiny_gpt2):
    table = run_gpt2(TEXT.encode(), "--tokens", 32)
    assert list(table) == ["f32", "mxfp4", NOVEL]
    assert all(speed > 0 and error < 1e-5 for _, _, speed, error in table.values())
    assert len({row[1] for row in table.values()}) == 3
    assert (
        run_gpt2(TEXT.encode(), "--tokens", 32, "--also", "lm_head")["mxfp4"][1]
        != table["mxfp4"][1]
    )

    tokens = torch.tensor([transformers.AutoTokenizer.from_pretrained(tiny_gpt2).encode(TEXT)[:32]])
    loss = transformers.GPT2LMHeadModel.from_pretrained(tiny_gpt2)(tokens, labels=tokens).loss
    assert table["f32"][1] == pytest.approx(math.exp(loss.item()), abs=0.01)


def test_gpt2_reads_text_however_it_was_saved(run_gpt2):
    windows = TEXT.replace("\n", "\r\n")
    files = TEXT.encode(), windows.encode("utf-8-sig")
    clean, *others = ([row[1] for row in run_gpt2(data).values()] for data in files)
    assert others == [clean]


def test_gpt2_names_what_is_wrong(run_gpt2, capsys):
    for data, more, cause in [
        (TEXT.encode("latin-1"), [], "is not UTF-8 text"),
        (TEXT.encode("utf-16"), [], "is not UTF-8 text"),
        (b"", [], "needs two tokens or more"),
        (TEXT.encode(), ["--formats", "mxfp5"], "mxfp5"),
        (TEXT.encode(), ["--new-tokens", 17], "room for 16 new tokens"),
    ]:
        with pytest.raises(SystemExit, match="1"):
            run_gpt2(data, *more)
        assert cause in capsys.readouterr().err


def test_each_recipe_learns_in_fp4(run):
    table = run("train_fp4.py", "--steps", 1, "--seeds", 1)
    assert list(table) == ["f32", "fp8", "mxfp8", "nvfp4", "nearest", "stochastic", "dge"]
    example = runpy.run_path(str(EXAMPLES / "train_fp4.py"))
    data, recipes = example["read_windows"](), example["recipes"](example["FP4"])
    losses = [example["train"](recipe, data, 20, 0) for recipe in recipes.values()]
    # An even guess among the bytes would give 5.5.
    assert len(set(losses)) == 7 and max(losses) < 3.4
