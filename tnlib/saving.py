"""``save`` and ``load`` for modules and estimators alike."""

from typing import Any

from torch import nn

from tnlib import checkpoint
from tnlib.checkpoint.files import PathLike
from tnlib.devices import DeviceLike
from tnlib.provenance import provenance_of


def save(model: object, path: PathLike) -> None:
    """Write a module or a fitted estimator to one safetensors file.

    If that fails, an older file stays whole. tnlib's models and torch's common layers are saved with
    their architecture. Of any other module, or one with hooks, only the weights are, and ``load``
    needs ``into=``.

    Example:
        >>> import tempfile, tnlib as tn
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     tn.save(tn.models.MPS(4, 2, 3), f"{folder}/mps.safetensors")
        ...     tn.load(f"{folder}/mps.safetensors").bond_dim
        [3, 3, 3]
    """
    if not isinstance(model, nn.Module):
        from tnlib.estimators.storage import packed  # scikit-learn takes a second to import.

        model = packed(model)
    checkpoint.save(model, path)


def load(path: PathLike, device: DeviceLike = None, *, into: nn.Module | None = None) -> Any:
    """Return the module in a file, in eval mode, or the estimator. No code from the file runs.

    Args:
        path: A file from ``save``, or a checkpoint of ``fit``.
        device: Where to put the model. By default the CPU, or wherever ``into`` is.
        into: A module to fill, built with the original arguments and given the original hooks.
            Pruned bonds are resized, tensorized layers replaced, and weights tied, masked and
            frozen as they were. If it differs in another way, it is refused and stays unchanged.
    """
    model = checkpoint.load(path, device, into=into)
    if provenance_of(model).estimator is None:
        return model
    from tnlib.estimators.storage import unpacked

    with checkpoint.refusing(f"{path} describes no valid estimator"):
        return unpacked(model)
