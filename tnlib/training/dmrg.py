"""Training by two-site sweeps, in the manner of DMRG."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from tnlib.errors import TrainingError
from tnlib.linalg import chains
from tnlib.linalg.splitting import thin_svd
from tnlib.linalg.truncation import Truncation
from tnlib.models import MPS, BornMachine
from tnlib.models.convolutional import Convolutional
from tnlib.modules import device_of
from tnlib.sizes import positive
from tnlib.training.data import as_source, hold_out
from tnlib.training.distributed import World
from tnlib.training.evaluation import likely_cause, measure
from tnlib.training.history import History
from tnlib.training.leakage import is_seen, record, sketch_of
from tnlib.training.tasks import Loss, TaskName, check_targets, infer_task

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


def _outer(a: Tensor, b: Tensor) -> Tensor:
    return (a.unsqueeze(2) * b.unsqueeze(1)).flatten(1)


class Sweeper:
    """A chain around a centre ``(left, phys, output, right)``, which always moves to the right.

    ``behind`` and ``ahead`` hold the other cores from the ends inwards, each as
    ``(outer, phys, inner)`` with its features and the environment on its inner bond. Turning round
    swaps the two.
    """

    def __init__(
        self, cores: list[Tensor], features: list[Tensor], position: int, center: Tensor
    ) -> None:
        self.feature, self.ones = features[position], features[0].new_ones(len(features[0]), 1)
        self.behind: list[tuple[Tensor, Tensor, Tensor]] = []
        self.ahead: list[tuple[Tensor, Tensor, Tensor]] = []
        self.center, self.is_turned = center, False
        for side in (
            (cores[:position], features[:position]),
            (chains.mirrored(cores[position + 1 :]), features[:position:-1]),
        ):
            carried = center.new_ones(1, 1)
            for core, feature in zip(*side, strict=True):
                core = chains.absorb(carried, core)
                state = _outer(self._environment(self.behind), feature) @ core.flatten(0, 1)
                forward, carried = whitening(state)
                self.behind.append((core @ forward, feature, state @ forward))
            self.center = chains.absorb(carried, self.center)
            self.turn()

    def _environment(self, side: list[tuple[Tensor, Tensor, Tensor]]) -> Tensor:
        return side[-1][2] if side else self.ones

    def turn(self) -> None:
        self.behind, self.ahead, self.is_turned = self.ahead, self.behind, not self.is_turned
        self.center = self.center.transpose(0, 3)

    def _solved(
        self,
        block: Tensor,
        right: Tensor,
        solve: Callable[..., Tensor],
        keep: Callable[[Tensor], int],
    ) -> Tensor:
        """Optimize ``(left * phys, output, right)``, leave a core behind, and return the rest."""
        left = _outer(self._environment(self.behind), self.feature)
        (to_left, from_left), (to_right, from_right) = whitening(left), whitening(right)
        left = left @ to_left
        block = solve(left, chains.absorb(from_left, block) @ from_right.T, right @ to_right)
        u, spectrum, _ = thin_svd(block.flatten(1))
        u = u[:, : keep(spectrum)]
        self.behind.append(
            ((to_left @ u).unflatten(0, (len(self.center), -1)), self.feature, left @ u)
        )
        return chains.absorb(u.T, block) @ to_right.T

    def advance(self, solve: Callable[..., Tensor], keep: Callable[[Tensor], int]) -> None:
        """Optimize the centre together with the next site, and move there."""
        core, feature, _ = self.ahead.pop()
        block = self.center.flatten(0, 1) @ core.flatten(0, 1).T
        rest = self._solved(block, _outer(self._environment(self.ahead), feature), solve, keep)
        self.center, self.feature = rest.unflatten(2, core.shape[:2]).permute(0, 3, 1, 2), feature

    def cores(
        self, solve: Callable[..., Tensor], keep: Callable[[Tensor], int], has_output: bool
    ) -> list[Tensor]:
        """Return the chain. An output gets its own core, after the centre."""
        middle = [self.center[:, :, 0]]
        if has_output:
            rest = self._solved(
                self.center.flatten(0, 1), self._environment(self.ahead), solve, keep
            )
            middle = [self.behind.pop()[0], rest]
        cores = [
            *[it[0] for it in self.behind],
            *middle,
            *chains.mirrored([it[0] for it in self.ahead]),
        ]
        return chains.mirrored(cores) if self.is_turned else cores


def start_sweeper(model: MPS, features: list[Tensor]) -> Sweeper:
    """Merge the output into the site before it; or, if it is first, into the one after."""
    cores = [core.to(features[0].dtype).to(features[0].device) for core in model.flat_cores()]
    if not model.out_features:
        return Sweeper(cores, features, 0, cores[0].unsqueeze(2))
    (output,) = model.out_features
    if output == 0:
        *others, last, end = chains.mirrored(cores)
        center = torch.tensordot(last, end, 1)
        sweeper = Sweeper([*others, last], features[::-1], len(others), center)
        sweeper.is_turned = True
        return sweeper
    center = torch.tensordot(cores[output - 1], cores.pop(output), 1)
    return Sweeper(cores, features, output - 1, center)


_CHUNK = 4096  # Samples at a time, so that their products stay in cache.
_RIDGE = 1e-4


def whitening(features: Tensor) -> tuple[Tensor, Tensor]:
    """Return ``W`` such that ``features @ W`` is about uncorrelated with variance 1, and its inverse."""
    values, vectors = torch.linalg.eigh((features.T @ features).double() / len(features))
    roots = (values.clamp(min=0) + _RIDGE * values[-1] + 1e-60).sqrt()
    return (vectors / roots).to(features.dtype), (vectors * roots).T.to(features.dtype)


def _outputs(left: Tensor, block: Tensor, right: Tensor) -> Tensor:
    """``(n, l)``, ``(l, c, r)`` and ``(n, r)`` give ``(n, c)``."""
    matrix, parts = block.flatten(1), zip(left.split(_CHUNK), right.split(_CHUNK), strict=True)
    return torch.cat(
        [(a @ matrix).unflatten(1, block.shape[1:]).mul_(b.unsqueeze(1)).sum(2) for a, b in parts]
    )


def _pull_back(left: Tensor, grad: Tensor, right: Tensor) -> Tensor:
    total = left.new_zeros(left.shape[1], grad.shape[1] * right.shape[1])
    for a, g, b in zip(left.split(_CHUNK), grad.split(_CHUNK), right.split(_CHUNK), strict=True):
        total.addmm_(a.T, (g.unsqueeze(2) * b.unsqueeze(1)).flatten(1))
    return total.unflatten(1, (grad.shape[1], -1))


def _step_length(loss: Callable[[Tensor], Tensor], outputs: Tensor, change: Tensor) -> float:
    """Return Newton's step along ``change``, halved until the loss falls."""
    length = outputs.new_zeros((), requires_grad=True)
    with torch.enable_grad():
        start = loss(outputs + length * change)
        (slope,) = torch.autograd.grad(start, length, create_graph=True)
        curvature = float(torch.autograd.grad(slope, length)[0]) if slope.requires_grad else 0.0
    step = -float(slope) / curvature if curvature > 0 else 1.0
    return next(
        (step / 2**i for i in range(12) if loss(outputs + step / 2**i * change) < start), 0.0
    )


def minimize(
    left: Tensor, block: Tensor, right: Tensor, loss: Callable[[Tensor], Tensor], n_steps: int
) -> Tensor:
    """Take conjugate-gradient steps. The outputs are linear in the block, so line searches are cheap."""
    outputs, last = _outputs(left, block, right), None
    for _ in range(n_steps):
        with torch.enable_grad():
            leaf = outputs.detach().requires_grad_()
            grad = _pull_back(left, torch.autograd.grad(loss(leaf), leaf)[0], right)
        direction = -grad
        if last is not None:
            carried = ((grad - last[0]) * grad).sum() / last[0].square().sum()
            direction += carried.clamp(min=0) * last[1]
        change = _outputs(left, direction, right)
        step = _step_length(loss, outputs, change)
        if not step:
            break
        block, outputs, last = block + step * direction, outputs + step * change, (grad, direction)
    return block
