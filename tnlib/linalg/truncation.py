"""The rules that decide how many singular values to keep."""

from dataclasses import dataclass
from numbers import Integral

from torch import Tensor


@dataclass(frozen=True, slots=True, kw_only=True)
class Truncation:
    """How many singular values to keep. The tightest limit wins, and one always survives.

    Attributes:
        rank: The most to keep.
        cum_percentage: Keep the fewest whose sum reaches this share of the total. Values are
            summed, not squared, and their scale does not matter.
        cutoff: Keep those that are at least this large.

    Example:
        >>> import torch
        >>> Truncation(cum_percentage=0.75).n_kept(torch.tensor([4.0, 2.0, 1.0, 1.0]))
        2
    """

    rank: int | None = None
    cum_percentage: float | None = None
    cutoff: float | None = None

    def __post_init__(self) -> None:
        if self.rank is not None and (not isinstance(self.rank, Integral) or self.rank < 1):
            raise ValueError(f"rank must be an integer of at least 1, got {self.rank!r}")
        if self.cum_percentage is not None and not 0 < self.cum_percentage <= 1:
            raise ValueError(f"cum_percentage must be in (0, 1], got {self.cum_percentage}")
        if self.cutoff is not None and not self.cutoff >= 0:
            raise ValueError(f"cutoff must be at least 0, got {self.cutoff}")

    @property
    def reads_values(self) -> bool:
        """Whether the rank depends on the singular values, and not on shapes alone."""
        return self.cum_percentage is not None or self.cutoff is not None

    def n_kept(self, spectrum: Tensor, scale: float = 1.0) -> int:
        """Return the rank for ``scale * spectrum``, which descends along its last axis.

        With batch axes, each rule keeps what its most demanding sample needs.
        """
        limits = [spectrum.shape[-1], self.rank or spectrum.shape[-1]]
        if self.reads_values and spectrum.numel():
            values = spectrum.detach().cpu().double().numpy()
            if self.cum_percentage is not None:
                running = values.cumsum(-1)
                short = running < self.cum_percentage * running[..., -1:]
                limits.append(short.sum(-1).max() + 1)
            if self.cutoff is not None:
                limits.append(max(1, (values * scale >= self.cutoff).sum(-1).max()))
        return int(min(limits))
