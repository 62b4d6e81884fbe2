"""The figures of a run, and the one by which its best epoch is chosen."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field

from tnlib.training.evaluation import Evaluation

_PREFIXES, _OWN = ("", "val_", "seen_"), ("loss", "accuracy")


@dataclass(repr=False)
class History:
    """One entry for each epoch. A list stays empty if its figure does not apply.

    Attributes:
        loss: The mean training loss, as measured during the epoch.
        accuracy: The training accuracy, likewise.
        val_loss: The loss on the validation data after the epoch.
        val_accuracy: The accuracy on it.
        seen_loss: Takes the place of ``val_loss`` if the model has been trained on that data.
        seen_accuracy: Likewise for ``val_accuracy``.
        lr: The learning rate of the first parameter group at the epoch's last step.
        seconds: The time that the epoch took.
        best_epoch: With validation, the index of the epoch that did best.
        stopped_early: Whether ``patience`` ran out, or a callback ended the run.
        metrics: The values of your own metrics, by their names, with ``val_`` or ``seen_`` as above.
    """

    loss: list[float] = field(default_factory=list)
    accuracy: list[float] = field(default_factory=list)
    val_loss: list[float] = field(default_factory=list)
    val_accuracy: list[float] = field(default_factory=list)
    lr: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    best_epoch: int | None = None
    stopped_early: bool = False
    seen_loss: list[float] = field(default_factory=list)
    seen_accuracy: list[float] = field(default_factory=list)
    metrics: dict[str, list[float]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.loss)

    def add(self, trained: Evaluation, validated: Evaluation | None, is_seen: bool = False) -> None:
        """Append one epoch's results."""
        for prefix, result in (("", trained), ("seen_" if is_seen else "val_", validated)):
            for name, value in result.figures.items() if result else ():
                key = prefix + name
                (getattr(self, key) if name in _OWN else self.metrics.setdefault(key, [])).append(
                    value
                )

    @property
    def curves(self) -> dict[str, list[float]]:
        """Every loss, accuracy and metric that has values, by its name."""
        names = [prefix + name for prefix in _PREFIXES for name in _OWN]
        return {name: it for name in names if (it := getattr(self, name))} | self.metrics

    def latest(self) -> str:
        """Return the last epoch's figures as text."""
        return ", ".join(f"{name}={values[-1]:.4g}" for name, values in self.curves.items())

    def __repr__(self) -> str:
        return f"History({len(self)} epochs in {sum(self.seconds):.1f} s: {self.latest()})"


@dataclass(frozen=True)
class Goal:
    """What makes an epoch better: a figure and its sign. By default accuracy, then loss."""

    name: str | None = None
    sign: int = 1

    @classmethod
    def of(cls, minimize: str | None, maximize: str | None, metrics: Collection[str]) -> "Goal":
        """Check the arguments of ``fit``."""
        for name in metrics:
            if name in _OWN or name.startswith(_PREFIXES[1:]):
                raise ValueError(f"the name {name!r} is taken; give the metric another")
        if minimize is not None and maximize is not None:
            raise ValueError("give minimize or maximize, not both")
        if (wanted := minimize or maximize) not in (None, *_OWN, *metrics):
            raise ValueError(f"{wanted!r} is none of the figures {[*_OWN, *metrics]}")
        return cls(wanted, -1 if minimize else 1)

    def score(self, result: Evaluation) -> tuple[float, float] | None:
        """Return a key by which better is larger, or None if the result is not finite."""
        score = result.score
        if self.name is not None:
            score = self.sign * result.figures[self.name], score[1]
        return score if all(map(math.isfinite, score)) else None
