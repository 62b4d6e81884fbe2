"""The record of a training run."""

from dataclasses import dataclass, field

from tnlib.training.evaluation import Evaluation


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
        stopped_early: Whether ``patience`` ran out.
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

    def __len__(self) -> int:
        return len(self.loss)

    def add(self, trained: Evaluation, validated: Evaluation | None, is_seen: bool = False) -> None:
        """Append one epoch's results."""
        for prefix, result in (("", trained), ("seen_" if is_seen else "val_", validated)):
            for name in ("loss", "accuracy"):
                if (value := getattr(result, name, None)) is not None:
                    getattr(self, prefix + name).append(value)

    def latest(self) -> str:
        """Return the last epoch's figures as text."""
        names = ("loss", "accuracy", "val_loss", "val_accuracy", "seen_loss", "seen_accuracy")
        return ", ".join(
            f"{name}={values[-1]:.4g}" for name in names if (values := getattr(self, name))
        )

    def __repr__(self) -> str:
        return f"History({len(self)} epochs in {sum(self.seconds):.1f} s: {self.latest()})"
