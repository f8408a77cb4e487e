"""What a ranking finds, as plain values."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Estimate(NamedTuple):
    """A candidate, as the screen sees it. Its KL is good for comparing, and is not measured."""

    name: str
    spec: str
    bits_per_value: float
    kl: float


@dataclass(frozen=True)
class Finalist:
    """A packed model, measured against the original on text that its calibration never saw."""

    name: str
    spec: str | None  # None for a plan.
    is_calibrated: bool
    bits_per_value: float
    kl: float  # In nats, for each token.
    kl_error: float | None  # Its standard error, over sequences. None if there is only one.
    agreement: float  # The share of tokens whose top choice is the original's.
    perplexity: float | None
    speed: float  # Of one token or example, over the original's.
    estimated_kl: float | None
    ties: list[str] = field(default_factory=list)  # Those whose KL cannot be told from its own.


class Layer(NamedTuple):
    name: str
    values: int
    kl: float  # Estimated, if it alone were rounded to the best single spec.
    planned_spec: str | None
    planned_bits: float | None


@dataclass(frozen=True)
class Findings:
    model: str
    source: str  # Of the batches, as a phrase.
    budget: float
    perplexity: float | None  # Of the original.
    finalists: list[Finalist]  # By bits.
    winner: Finalist
    screened: list[Estimate]
    layers: list[Layer]
    activations: str | None
    kv_cache: str | None


def fits(bits: float, budget: float) -> bool:
    """To the three decimals that reports show, so that a tensor scale does not count."""
    return round(bits, 3) <= budget
