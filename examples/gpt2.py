"""GPT-2's perplexity and speed of generation, with its weights packed in several formats.

pip install . torch transformers
python examples/gpt2.py book.txt
"""

import argparse
import copy
import math
import statistics
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import fpjit
import fpjit.torch

# No hardware or library has the last.
FORMATS = ["mxfp8", "mxfp6", "mxfp4", "nvfp4", "nf4", "e2m2:block=32,scale=bf16"]
PROMPT_TOKENS = 16


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    option = parser.add_argument
    option("text", type=Path, help="a text file, in UTF-8")
    option("--model", default="openai-community/gpt2", help="a model's name or folder")
    option("--formats", nargs="+", default=FORMATS, metavar="SPEC")
    option("--also", nargs="+", default=[], metavar="PATTERN", help="more to pack, such as lm_head")
    option("--skip", nargs="+", default=[], metavar="PATTERN", help="layers to leave in f32")
    option("--tokens", type=positive, default=4096, help="how much of the text to score")
    option("--new-tokens", type=positive, default=64, help="how many to generate in each round")
    option("--rounds", type=positive, default=5, help="how often to time each model")
    return parser


def read_text(path: Path) -> str:
    """A byte order mark and carriage returns would become tokens, so neither is kept."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from None


def perplexity(model: Any, tokens: Tensor) -> float:
    """Every token but the first is predicted once, in windows as long as the model takes."""
    length, loss = model.config.max_position_embeddings, 0.0
    for inputs, targets in zip(tokens[:-1].split(length), tokens[1:].split(length), strict=True):
        logits = model(inputs[None]).logits[0]
        loss += float(torch.nn.functional.cross_entropy(logits, targets, reduction="sum"))
    return math.exp(loss / (len(tokens) - 1))


def tokens_per_second(model: Any, prompt: Tensor, count: int) -> float:
    start = time.perf_counter()
    model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        min_new_tokens=count,
        max_new_tokens=count,
        pad_token_id=model.config.eos_token_id,
    )
    return count / (time.perf_counter() - start)


def median_speeds(models: list[Any], prompt: Tensor, count: int, rounds: int) -> list[float]:
    """The models take turns, so that a slow spell hits them all. A first round compiles."""
    turns = [[tokens_per_second(m, prompt, count) for m in models] for _ in range(rounds + 1)]
    return [statistics.median(speeds) for speeds in zip(*turns[1:], strict=True)]


def megabytes(model: Any) -> float:
    return sum(int(weight.nbytes) for weight in model.parameters()) / 1e6


def packed_copy(model: Any, spec: str, choice: dict[str, Any], prompt: Tensor) -> tuple[Any, float]:
    """Also returns how far its logits are from the fake-quantized model's, over their size."""
    model = fpjit.torch.convert(copy.deepcopy(model), weights=spec, **choice, quiet=True)
    # Before it runs, so that a stochastic spec draws the same in both.
    packed = fpjit.torch.pack(copy.deepcopy(model))
    simulated = model(prompt).logits
    return packed, float((packed(prompt).logits - simulated).abs().max() / simulated.abs().max())


def compare(options: argparse.Namespace) -> None:
    text = read_text(options.text)
    for spec in options.formats:  # A mistake shows before any download.
        fpjit.Spec(spec)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids[: options.tokens])
    if len(tokens) < 2:
        raise ValueError(f"perplexity needs two tokens or more, but there are {len(tokens)}")
    plain = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    prompt = tokens[None, :PROMPT_TOKENS]
    room = plain.config.max_position_embeddings - prompt.shape[1]
    if options.new_tokens > room:
        raise ValueError(f"the model has room for {room} new tokens, not {options.new_tokens}")

    rows = [("f32", plain, 0.0)]
    choice = {"also": options.also, "skip": options.skip}
    rows += [(spec, *packed_copy(plain, spec, choice, prompt)) for spec in options.formats]
    speeds = median_speeds([row[1] for row in rows], prompt, options.new_tokens, options.rounds)
    width = max(len(name) for name in ["weights", *options.formats])
    print(f"{len(tokens)} tokens of {options.text.name}, on {torch.get_num_threads()} threads")
    print(f"{'weights':{width}}        MB  perplexity  tokens/s  logit error")
    for (name, model, error), speed in zip(rows, speeds, strict=True):
        figures = f"{megabytes(model):8.1f}  {perplexity(model, tokens):10.2f}  {speed:8.1f}"
        print(f"{name:{width}}  {figures}  {error:11.1e}", flush=True)


def main() -> None:
    parser = make_parser()
    try:
        with torch.inference_mode():
            compare(parser.parse_args())
    except (OSError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    main()
