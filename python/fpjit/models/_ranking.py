"""The result of a ranking: its reports, and the winner as a model."""

import json
import math
import os
import tempfile
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from .._pictures import Picture
from .._qtensor import QTensor
from .._spec import Spec, as_spec
from ..torch._selection import counted, find_weights
from ._judge import Setting, packed_twin
from ._results import Estimate, Finalist, Findings

MOST_LISTED_SPECS = 6


def check_folder(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} is there already, and is no empty folder")
    check_parent(folder)


def check_parent(path: Path) -> None:
    parent = path.resolve().parent
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise OSError(f"cannot write {path}: {parent} is no folder that can be written to")


def finalist_line(each: Finalist, is_winner: bool) -> str:
    error = "" if each.kl_error is None else f"± {each.kl_error:.2g}"
    surprise = "" if each.perplexity is None else f"{each.perplexity:.2f}"
    return (
        f"{'*' if is_winner else ' '} {each.bits_per_value:6.3f} {each.kl:9.3g} {error:<10}"
        f"{each.agreement:9.1%} {surprise:>10} {each.speed:6.2f}  {each.name}"
    )


class Ranking:
    """`print` shows its table, and a notebook its picture."""

    def __init__(
        self,
        findings: Findings,
        model: Any,
        codes: dict[str, QTensor],
        setting: Setting,
        tokenizer: Any,
        dtype: torch.dtype | None,
        layout: str | None,
    ) -> None:
        self._layout = layout or "fpjit"
        self._findings, self._model, self._codes = findings, model, codes
        self._setting, self._tokenizer, self._dtype = setting, tokenizer, dtype

    @property
    def finalists(self) -> list[Finalist]:
        """By their bits."""
        return self._findings.finalists

    @property
    def winner(self) -> Finalist:
        """The finalist of the least KL within the budget."""
        return self._findings.winner

    @property
    def screened(self) -> list[Estimate]:
        return self._findings.screened

    @property
    def plan(self) -> dict[str, Spec]:
        """The winner's spec for each tensor."""
        layers = self._findings.layers
        return {layer.name: as_spec(self.winner.spec or layer.planned_spec) for layer in layers}

    def pack(self) -> Any:
        """A new model with the winner's codes, which shares the original's other tensors."""
        return packed_twin(self._model, self._codes, self._setting)

    def plan_lines(self) -> list[str]:
        layers, names = self._findings.layers, {each.spec: each.name for each in self.screened}
        values, tensors = Counter[str](), Counter[str]()
        for layer in layers:
            if layer.planned_spec:
                values[names[layer.planned_spec]] += layer.values
                tensors[names[layer.planned_spec]] += 1
        if not values:
            return []
        if self.winner.spec:
            return ["The plan did not beat the best single spec, and is not kept."]
        listed = values.most_common(MOST_LISTED_SPECS)
        lines = [
            f"  {size / values.total():4.0%} of the values, in "
            f"{counted(tensors[name], 'tensor')}: {name}"
            for name, size in listed
        ]
        rest = len(values) - len(listed)
        return [
            "The plan has:",
            *lines,
            *([f"  the rest in {counted(rest, 'other spec')}"] if rest else []),
        ]

    def table(self) -> str:
        found = self._findings
        roles = {"activations": found.activations, "the KV cache": found.kv_cache}
        lines = [
            f"{found.model}: {counted(len(found.screened), 'candidate')} screened for "
            f"{counted(len(found.layers), 'tensor')}, and these measured on a held-out part of "
            f"{found.source}",
            *(f"All have {role} in {as_spec(spec).name}." for role, spec in roles.items() if spec),
            "",
            "    bits        KL           top token perplexity  speed  candidate",
            *(finalist_line(each, each is self.winner) for each in self.finalists),
            f"{'':38}{'' if found.perplexity is None else f'{found.perplexity:.2f}':>10}"
            "   1.00  the original",
            "",
            f"The best within {found.budget:g} bits is {self.winner.name}.",
        ]
        if self.winner.spec and self.winner.name.startswith("fitted"):
            lines.append(f"Its spec is {self.winner.spec}")
        ranked = sorted(self.finalists, key=lambda each: each.kl)
        for place, each in enumerate(ranked):
            if later := [other.name for other in ranked[place + 1 :] if other.name in each.ties]:
                lines.append(f"{each.name} cannot be told apart from {' or '.join(later)}")
        return "\n".join(lines + self.plan_lines())

    def json(self) -> str:
        """As in the other commands, a figure that is not finite is a string."""
        found = self._findings
        report = {
            "fpjit_rank": 1,
            **asdict(found),
            "winner": self.winner.name,
            "screened": [each._asdict() for each in found.screened],
            "layers": [layer._asdict() for layer in found.layers],
        }
        report = tree_map_only(float, lambda x: x if math.isfinite(x) else str(x), report)
        return json.dumps(report, indent=1, ensure_ascii=False)

    def plot(self) -> Picture:
        """KL against bits, and each layer's sensitivity."""
        from ._picture import draw

        return Picture(draw(self._findings))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the report to a .json file, or the picture to an .svg file."""
        if Path(path).suffix.lower() == ".json":
            Path(path).write_text(self.json() + "\n", encoding="utf-8")
        elif Path(path).suffix.lower() == ".svg":
            self.plot().save(path)
        else:
            raise ValueError(f"the path must end in .json or .svg, unlike {path!r}")

    def save_pretrained(self, folder: str | os.PathLike[str], layout: str | None = None) -> None:
        """Writes the winner for from_pretrained, by default in the ranking's own layout.

        The folder appears only when it is complete.
        """
        if not hasattr(self._model, "save_pretrained"):
            raise ValueError("that is for models of transformers: save pack().state_dict() instead")
        check_folder(target := Path(folder).resolve())
        twin = self.pack()
        # What was widened for the CPU goes back to the dtype of its files, which loses nothing.
        for weight in find_weights(twin) if self._dtype else ():
            narrow = weight.tensor.detach().to(self._dtype)
            narrow = narrow if weight.is_packed else torch.nn.Parameter(narrow)
            if weight.is_packed or narrow.to(weight.tensor.dtype).equal(weight.tensor):
                for slot in weight.slots:
                    slot.module._parameters[slot.name] = narrow
        with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as work:
            twin.save_pretrained(Path(work, "model"), layout=layout or self._layout)
            if self._tokenizer:
                self._tokenizer.save_pretrained(Path(work, "model"))
            os.replace(Path(work, "model"), target)

    def __str__(self) -> str:
        return self.table()

    def __repr__(self) -> str:
        return f"<fpjit.Ranking of {len(self.finalists)} finalists, won by {self.winner.name}>"

    def _repr_svg_(self) -> str:
        return self.plot().svg
