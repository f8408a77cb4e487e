"""fpjit.rank and `fpjit rank`, on tiny models."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
import transformers
from architectures import build
from distributed import Client
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn

import fpjit
import fpjit.torch
from fpjit._c import CHECKOUT, DIRECTORY
from fpjit.models import _judge
from fpjit.models._plan import choose_plan

FEW = ["int3:block=16,scale=f16", "int5:block=16,scale=f16"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(1)


def tokens(count):
    return list(torch.randint(3, 100, (count, 4, 24)))


def command(*words, python=sys.executable):
    environment = os.environ | {"FPJIT_PYTHON": str(python), "PYTHONPATH": ""}
    words = [DIRECTORY / "fpjit", "rank", *words]
    return subprocess.run(words, capture_output=True, text=True, env=environment)


@torch.no_grad()
def plain_figures(original, rounded, batches):
    x = torch.cat(batches)
    own, output = original(x).logits.log_softmax(-1), rounded(x, labels=x)
    kls = nn.functional.kl_div(
        output.logits.log_softmax(-1), own, reduction="none", log_target=True
    )
    means = kls.sum(-1).mean(1)
    agreement = (own.argmax(-1) == output.logits.argmax(-1)).float().mean()
    found = means.mean(), means.std() / len(means) ** 0.5, agreement, output.loss.exp()
    return tuple(map(float, found))


def figures(each):
    return each.kl, each.kl_error, each.agreement, each.perplexity


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "MixtralForCausalLM"])
def test_figures_agree_with_plain_pytorch_and_with_pack(name):
    model, first, second = build(name), tokens(8), tokens(3)
    before = {key: x.clone() for key, x in model.state_dict().items()}
    found = fpjit.rank(model, FEW, only=True, calibration=first, evaluation=second, quiet=True)
    assert all(torch.equal(x, before[key]) for key, x in model.state_dict().items())
    assert {each.name for each in found.finalists} == {*FEW, *(f"{x}, nearest" for x in FEW)}
    for each in found.finalists:
        packed = type(model)(model.config).eval()
        packed.load_state_dict(before)
        fpjit.torch.pack(
            packed, weights=each.spec, calibration=first if each.is_calibrated else None
        )
        assert figures(each) == pytest.approx(plain_figures(model, packed, second), rel=1e-3)
        assert each.bits_per_value == fpjit.Spec(each.spec).bits + 1 and each.speed > 0
    assert found.winner.name == FEW[0]
    assert figures(found.winner) == pytest.approx(
        plain_figures(model, found.pack(), second), rel=1e-3
    )


def test_a_plan_spends_its_bits_where_predictions_mind():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.loud, self.faint = nn.Linear(64, 16), nn.Linear(64, 16)

        def forward(self, x):
            return self.loud(x) + self.faint(x) / 100

    specs = [f"int{bits}:block=16,scale=f16" for bits in (3, 4, 5)]
    options = {"only": True, "budget": 5, "quiet": True}
    batches = {"calibration": [torch.randn(999, 64)], "evaluation": [torch.randn(200, 64)]}
    found = fpjit.rank(model := Model(), specs, **options, **batches)
    assert (found.winner.name, found.winner.bits_per_value, found.winner.perplexity) == (
        "plan",
        5,
        None,
    )
    assert [str(spec) for spec in found.plan.values()] == [specs[2], specs[0]]
    assert 0.5 < found.winner.estimated_kl / found.winner.kl < 2
    assert "50% of the values, in 1 tensor: int5" in str(found)

    # The judging inputs never meet the layer that the calibration's made loud.
    model.loud, model.faint = nn.Linear(64, 16), nn.Linear(64, 16)
    model.loud.weight.data[:, 32:], model.faint.weight.data[:, :32] = 0, 0
    batches["calibration"][0][:, 32:] /= 100
    batches["evaluation"][0][:, :32] = 0
    found = fpjit.rank(model, specs, **options, **batches)
    assert found.winner.spec == specs[1] and "is not kept" in str(found)


def test_a_plan_is_near_the_best_of_all():
    bits = torch.arange(3.0, 7)[:, None] * torch.tensor([1.0, 1, 2, 3, 1])
    kls = torch.rand(5) * 4 ** -torch.arange(4.0)[:, None]

    def totals(rows):
        return [float(table[list(rows), range(5)].sum()) for table in (kls, bits)]

    best = min(kl for kl, size in map(totals, itertools.product(range(4), repeat=5)) if size <= 36)
    kl, size = totals(choose_plan(kls, bits, 36))
    assert size <= 36 and kl <= 1.2 * best


def test_twins_cannot_be_told_apart_and_other_roundings_count():
    model, batches = build("LlamaForCausalLM"), {"calibration": tokens(2), "evaluation": tokens(4)}
    specs = {"one": FEW[0], "its <twin> $x$": f"{FEW[0]},min_scale=1e-9", "wide": FEW[1]}
    found = fpjit.rank(model, specs, only=True, quiet=True, **batches)
    by_name = {each.name: each for each in found.finalists}
    assert "its <twin> $x$" in by_name["one"].ties and "wide" not in by_name["one"].ties
    assert "one cannot be told apart from its <twin> $x$" in str(found)
    labels = {text.text for text in ElementTree.fromstring(found.plot().svg).iter()}
    assert labels >= {*by_name, "self_attn.q_proj"}
    for option in ("activations", "kv_cache"):
        worse = fpjit.rank(
            model, FEW[1], only=True, quiet=True, **batches, **{option: "int2:block=16"}
        )
        assert worse.winner.kl > 2 * by_name["wide"].kl


def test_it_resumes_and_dask_gives_the_same_figures(monkeypatch, capsys):
    model = build("LlamaForCausalLM")
    options = {"only": True, "calibration": tokens(2), "evaluation": tokens(2)}
    calls, score = [], _judge.score

    def interrupted(*given):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return score(*given)

    monkeypatch.setattr(_judge, "score", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fpjit.rank(model, FEW, **options)
    assert "rank: screening 2 candidates" in capsys.readouterr().err
    resumed = fpjit.rank(model, FEW, **options)
    printed = capsys.readouterr().err
    assert len(calls) == 5 and "going on" in printed and "screening" not in printed
    assert not any(Path(os.environ["FPJIT_CACHE_DIR"], "rank").iterdir())

    monkeypatch.undo()
    with Client(
        n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as dask:
        spread = fpjit.rank(model, FEW, executor=dask.get_executor(), **options)
    for one, other in zip(resumed.finalists, spread.finalists, strict=True):
        assert figures(one) == pytest.approx(figures(other), rel=1e-4)


@pytest.mark.parametrize(
    ("options", "saying"),
    [
        ({"budget": 2}, "no candidate fits 2 bits: the smallest has 4.000"),
        ({"evaluation": None}, "give both calibration and evaluation"),
        ({"calibration": None, "evaluation": None}, "needs calibration and evaluation"),
        ({"kv_cache": "e4m3"}, "has no KV cache"),
        ({"specs": "int4:rotate=64"}, r"does not divide 0\.weight"),
        ({"specs": None}, "only needs some specs"),
        ({"device": "cpu"}, "computes where it is"),
    ],
)
def test_refusals(options, saying):
    batches = dict.fromkeys(("calibration", "evaluation"), [torch.randn(4, 32)])
    usual = {"specs": FEW, "only": True, "quiet": True} | batches
    with pytest.raises(ValueError, match=saying):
        fpjit.rank(nn.Sequential(nn.Linear(32, 8)), **usual | options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    build("LlamaForCausalLM", max_position_embeddings=16).bfloat16().save_pretrained(path)
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(100)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(path)
    return path


def test_the_command_needs_no_text_and_writes_a_model(folder, tmp_path):
    own, out, picture = f"@{CHECKOUT}/examples/pick4.fpir", tmp_path / "out", tmp_path / "a.svg"
    done = command(
        folder, "--budget", "4.5", "--spec", own, "--json", "--out", out, "--plot", picture
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    screened, finalists = ({x["name"]: x for x in report[key]} for key in ("screened", "finalists"))
    assert {"mxfp6", "int4:block=32,scale=f16", "q4_k", own} <= screened.keys()
    assert (
        any(name.startswith("fitted4") for name in screened) and {own, "plan"} <= finalists.keys()
    )
    fitting = [each["kl"] for each in finalists.values() if round(each["bits_per_value"], 3) <= 4.5]
    assert finalists[report["winner"]]["kl"] == min(fitting)
    assert "pick4" in picture.read_text()

    loaded = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert isinstance(loaded.model.layers[0].mlp.up_proj.weight, fpjit.torch.PackedWeight)
    assert loaded.dtype == torch.bfloat16 and transformers.AutoTokenizer.from_pretrained(out)
    original = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert plain_figures(original, loaded.float(), tokens(4))[0] < 3 * min(fitting)


def test_a_winner_is_written_for_other_tools(folder, tmp_path):
    out = tmp_path / "out"
    done = command(folder, "--layout", "compressed-tensors", "--budget", "5", "--out", out)
    assert done.returncode == 0, done.stderr
    config = json.loads((out / "config.json").read_text())["quantization_config"]
    assert config["quant_method"] == "compressed-tensors"
    name = "model.layers.0.mlp.up_proj.weight"
    original, rounded = (fpjit.load(path, library="torch")[name] for path in (folder, out))
    assert 0 < (fpjit.dequantize(rounded) - original).norm() / original.norm() < 0.25


def test_text_is_cut_into_parts_that_do_not_meet(folder, tmp_path, monkeypatch, capsys):
    from fpjit.models import __main__, _text

    model, tokenizer, _ = _text.load_model(folder, None)
    text = "\n".join(f"w{i}" for i in range(96))
    first, second = _text.windows_of_text(model, tokenizer, text)
    assert first.max() < second.min() and len(first) + len(second) == 6

    def report(data):
        (tmp_path / "text").write_bytes(data)
        words = [
            "rank",
            str(folder),
            "--only",
            "--spec",
            FEW[0],
            "--json",
            "--text",
            str(tmp_path / "text"),
        ]
        monkeypatch.setattr(sys, "argv", words)
        __main__.main()
        return [each["kl"] for each in json.loads(capsys.readouterr().out)["finalists"]]

    assert report(text.encode()) == report(text.replace("\n", "\r\n").encode("utf-8-sig"))
    for data, saying in (
        (b"w1 w2", "has 2 tokens, but needs 64"),
        (text.encode("utf-16"), "not UTF-8"),
    ):
        with pytest.raises(SystemExit, match=saying):
            report(data)


def test_an_encoder_and_a_missing_device_are_refused(folder, tmp_path):
    build("BertForMaskedLM").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no whole causal language model"):
        fpjit.rank(tmp_path)
    with pytest.raises(ValueError, match="PyTorch cannot compute on gpu"):
        fpjit.rank(folder, device="gpu")


def test_sampled_text_follows_the_model(folder):
    """Its surprise at its own tokens is then its entropy."""
    from fpjit.models import _text

    model, _, _ = _text.load_model(folder, None)
    model.lm_head.weight.data *= 5
    windows = _text.sample_windows(model, 200, 0, lambda _: None)
    output = model(windows, labels=windows)
    entropy = torch.distributions.Categorical(logits=output.logits[:, :-1]).entropy().mean()
    assert windows.shape == (200, 16) and output.loss.item() == pytest.approx(
        entropy.item(), rel=0.05
    )


def test_the_command_checks_its_outputs_first_and_says_what_to_install(folder, tmp_path):
    done = command("nowhere", "--out", folder)
    assert done.returncode == 1 and "is no empty folder" in done.stderr
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    for python in (tmp_path / "bare/bin/python", tmp_path / "none"):
        done = command(folder, python=python)
        assert done.returncode == 1 and "pip install 'fpjit[models]'" in done.stderr
        assert "Traceback" not in done.stderr
