"""A spec for each layer, within a budget of bits."""

from torch import Tensor


def choose_plan(kls: Tensor, bits: Tensor, most_bits: float) -> list[int]:
    """Both tables have a row for each spec and a column for each layer. Returns each layer's row.

    From the smallest specs on, it takes the step that saves most KL for its bits and still fits.
    """
    kls = kls.nan_to_num(posinf=1e30)
    rows = (bits + kls / (kls.max() + 1)).argmin(0)
    while True:
        now_kls, now_bits = kls.gather(0, rows[None]), bits.gather(0, rows[None])
        saved, added = now_kls - kls, bits - now_bits
        is_open = (saved > 0) & (added <= most_bits - now_bits.sum())
        if not is_open.any():
            return rows.tolist()
        best = int((saved / added.clamp(min=1e-3)).where(is_open, -1).argmax())
        row, layer = divmod(best, bits.shape[1])
        rows[layer] = row
