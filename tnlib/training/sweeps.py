"""Training by two-site sweeps, in the manner of DMRG."""

import time
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from tnlib.errors import TrainingError
from tnlib.linalg.truncation import Truncation
from tnlib.models import MPS, BornMachine
from tnlib.models.convolutional import Convolutional
from tnlib.modules import device_of
from tnlib.sizes import positive
from tnlib.training.diagnosis import likely_cause
from tnlib.training.evaluation import measure
from tnlib.training.history import History
from tnlib.training.inference import check_targets, infer_task
from tnlib.training.local_solver import minimize
from tnlib.training.processes import World
from tnlib.training.recording import is_seen, record, sketch_of
from tnlib.training.sources import as_source, hold_out
from tnlib.training.sweeper import start_sweeper
from tnlib.training.tasks import Loss, TaskName

_SMOOTHING = 0.1


def _check(model: Any) -> None:
    is_plain = isinstance(model, MPS) and not isinstance(model, BornMachine | Convolutional)
    if not is_plain or model.boundary != "obc" or len(model.out_features) > 1 or model.n_inputs < 2:
        raise ValueError(
            "sweeps need an MPSLayer or MPS with open ends, two or more inputs, and at most one "
            "output"
        )
    if (
        model.in_features != sorted(model.in_features)
        or model.renormalize
        or model.n_batches != 1
        or model.dtype.is_complex
    ):
        raise ValueError(
            "sweeps need a real model with inputs in order, one batch axis, and no renormalize"
        )


def fit_sweeps(
    model: MPS,
    data: Any,
    *,
    sweeps: int = 2,
    max_bond: int = 16,
    cutoff: float = 1e-3,
    steps: int = 2,
    task: TaskName | None = None,
    loss: Loss | None = None,
    validation: Any = None,
    progress: bool = True,
) -> History:
    """Train an open ``MPSLayer`` or ``MPS`` in place, two sites at a time. Bonds grow and shrink.

    The model takes the new cores after each whole sweep, so optimizers built before must be
    built again. The cache takes ``samples * sites * max_bond`` numbers.

    Args:
        model: The model. It may start at any bond size, even 1.
        data: As for ``fit``. Every update uses all of it.
        sweeps: How often to go from the output to both ends and back.
        max_bond: The largest size of a bond.
        cutoff: Singular values below this share of the largest are dropped.
        steps: Conjugate-gradient steps for each pair.
        task: As for ``fit``.
        loss: As for ``fit``, but labels are smoothed by default: logits that grow without bound
            do not survive truncation.
        validation: Data to measure after each sweep, or a share of ``data`` to hold out.
        progress: Whether to show a progress bar.

    Returns:
        A history with an entry for each sweep.
    """
    _check(model)
    for name, value in (("sweeps", sweeps), ("max_bond", max_bond), ("steps", steps)):
        positive(name, value)
    if not 0 <= cutoff < 1:
        raise ValueError(f"cutoff must be in [0, 1), got {cutoff}")
    whole = as_source(data, model)
    source, held_out = hold_out(whole, validation)
    model.check_budget(source.n_samples * model.n_inputs * max_bond * model.dtype.itemsize)
    settled, (x, y) = infer_task(model, whole, loss, task), source.sample(source.n_samples)
    settled.check(y)
    if held_out is not None:
        check_targets(model, held_out, settled)
    model.adapt_to(x)
    shape = (-1, *[node.size("input") for node in model.out_env])

    def solve(left: Tensor, block: Tensor, right: Tensor) -> Tensor:
        if not block.isfinite().all():
            raise TrainingError(f"the outputs are NaN or infinite. {likely_cause(model, x)}")
        return minimize(
            left,
            block,
            right,
            lambda outputs: settled.loss(outputs.view(shape), y, _SMOOTHING),
            steps,
        )

    def keep(spectrum: Tensor) -> int:
        return Truncation(rank=max_bond, cutoff=cutoff * float(spectrum[0])).n_kept(spectrum)

    history = History()
    with (
        torch.no_grad(),
        torch.autocast(device_of(model).type, enabled=False),  # The solver needs full precision.
        tqdm(total=sweeps * 2 * (model.n_inputs - 1), unit="pair", disable=not progress) as bar,
    ):
        embedded = model.embed(x)
        sweeper = start_sweeper(
            model,
            embedded if isinstance(embedded, list) else list(embedded.transpose(0, 1).contiguous()),
        )
        for _ in range(sweeps):
            started = time.perf_counter()
            for leg, n_moves in enumerate(
                (len(sweeper.ahead), model.n_inputs - 1, len(sweeper.behind))
            ):
                if leg:
                    sweeper.turn()
                for _ in range(n_moves):
                    sweeper.advance(solve, keep)
                    bar.update()
            model.set_flat_cores(sweeper.cores(solve, keep, bool(model.out_features)))
            if not history:
                record(model, settled, source, [sketch_of(source)])
                has_seen = is_seen(model, held_out, World())
            validated = None if held_out is None else measure(model, held_out, settled, World())
            history.add(measure(model, source, settled, World()), validated, has_seen)
            history.seconds.append(time.perf_counter() - started)
            bar.set_postfix_str(history.latest())
    return history
