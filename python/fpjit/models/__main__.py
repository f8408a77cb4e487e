"""The command `fpjit rank`."""

import argparse
import signal
import sys
from pathlib import Path

import transformers

from .._spec import Spec, as_spec, define, with_key
from ._rank import rank
from ._ranking import check_folder, check_parent


def read_spec(word: str) -> Spec:
    """@FILE stands for the format that the file defines, and keys may follow it."""
    if not word.startswith("@"):
        return as_spec(word)
    path, _, keys = word[1:].rpartition(":")
    if "=" not in keys or not path:
        return define(Path(word[1:]))
    return with_key(define(Path(path)), keys)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "fpjit rank", description="Rank formats by a model's own predictions.", allow_abbrev=False
    )
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help="a causal language model's folder, GGUF file or name on the hub",
    )
    add("--text", metavar="FILE", help="calibrate and judge on this, not on what the model samples")
    add("--budget", metavar="BITS", type=float, help="also try a spec for each layer within this")
    add("--spec", action="append", default=[], help="also measure this one; may be repeated")
    add("--only", action="store_true", help="leave out the usual candidates")
    add("--activations", metavar="SPEC", help="round each layer's inputs too")
    add("--kv-cache", metavar="SPEC", help="round the keys and values too")
    add("--also", metavar="PATTERN", action="append", default=[], help="round these tensors too")
    add("--skip", metavar="PATTERN", action="append", default=[], help="keep these tensors")
    add("--device", metavar="NAME", help="compute on cpu (the default), cuda or cuda:N")
    add("--seed", metavar="N", type=int, default=0, help="for sampling and stochastic rounding")
    add("--out", metavar="FOLDER", type=Path, help="write the winner, for from_pretrained")
    add("--layout", metavar="NAME", help="compressed-tensors: rank what it holds, and write that")
    add("--json", action="store_true", help="print the report as JSON")
    add(
        "--plot", metavar="FILE.svg", type=Path, help="draw KL against bits, and each layer's share"
    )
    add("--quiet", action="store_true", help="show no progress")
    return parser


def run(options: argparse.Namespace) -> None:
    # A mistake in these should not cost the minutes of a ranking.
    if options.out:
        check_folder(options.out)
    if options.plot:
        if options.plot.suffix.lower() != ".svg" or options.plot.is_dir():
            raise ValueError(f"--plot takes a file that ends in .svg, unlike {options.plot}")
        check_parent(options.plot)
    try:
        text = options.text and Path(options.text).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{options.text} is not UTF-8 text: {error}") from None
    activations, kv_cache = (
        None if word is None else read_spec(word)
        for word in (options.activations, options.kv_cache)
    )
    found = rank(
        options.model,
        {word: read_spec(word) for word in options.spec},
        text=text,
        activations=activations,
        kv_cache=kv_cache,
        **{
            key: vars(options)[key]
            for key in ("only", "budget", "also", "skip", "device", "seed", "quiet", "layout")
        },
    )
    print(found.json() if options.json else found.table(), flush=True)
    if options.out:
        found.save_pretrained(options.out)
    if options.plot:
        found.save(options.plot)


def main() -> None:
    options = make_parser().parse_args()
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        run(options)
    except (ValueError, OSError, MemoryError) as error:
        sys.exit(f"fpjit: {error}")
    except KeyboardInterrupt:
        print("fpjit: interrupted; the same command goes on from here", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
