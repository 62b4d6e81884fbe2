"""Training by two-site sweeps, in the manner of DMRG.

The output axis travels with the pair of sites that is being optimized. What lies to either side
is contracted with the data once and cached. Both sides are whitened, so a few gradient steps
nearly solve a pair, and its SVD drops what matters least on the data.
"""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from tnlib.errors import TrainingError
from tnlib.linalg.chains import absorb, widened
from tnlib.linalg.scales import conditioned, mirrored, normalized
from tnlib.linalg.splitting import Truncation, thin_svd
from tnlib.models import MPS, BornMachine
from tnlib.models.convolutional import Convolutional
from tnlib.modules import device_of
from tnlib.sizes import positive
from tnlib.training.batches import Inputs, parts
from tnlib.training.data import DataLike, as_source, hold_out
from tnlib.training.distributed import ALONE
from tnlib.training.evaluation import likely_cause, measure
from tnlib.training.hints import runnable
from tnlib.training.history import History
from tnlib.training.leakage import record, sketch_of, warn_if_seen
from tnlib.training.tasks import Loss, TaskName, infer_task

_Objective = Callable[[Tensor], Tensor]  # The loss of all samples' outputs.
_SMOOTHING = 0.1
_CHUNK = 4096  # Samples at a time, so that their products stay in cache.
_RIDGE = 1e-4
_HOPELESS = 1e3  # A start whose loss is this many times that of outputs near 1 is scaled down.


def _check(model: MPS) -> None:
    is_plain = isinstance(model, MPS) and not isinstance(model, BornMachine | Convolutional)
    if not is_plain or model.boundary != "obc" or model.dtype.is_complex or model.renormalize:
        raise ValueError("sweeps need a real MPSLayer or MPS with open ends and no renormalize")
    model.require_all_inputs("fit_sweeps")
    if model.n_inputs < 2 or model.in_features != sorted(model.in_features):
        raise ValueError("sweeps need two or more inputs, in the order of their sites")
    if len(model.out_features) > 1 or model.n_batches != 1:
        raise ValueError("sweeps need at most one output, and one batch axis")


def fit_sweeps(
    model: MPS,
    data: DataLike,
    *,
    sweeps: int = 2,
    max_bond: int = 16,
    cutoff: float = 1e-3,
    steps: int = 2,
    task: TaskName | None = None,
    loss: Loss | None = None,
    validation: DataLike | float | None = None,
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
    settled = infer_task(
        runnable(model, lambda count: source.sample(count)[0]), whole, loss, task, held_out
    )
    x, y = source.sample(source.n_samples)
    settled.check(y)
    model.adapt_to(x if isinstance(x, Tensor) else parts(x))
    shape = (-1, *[node.size("input") for node in model.out_env])

    def objective(outputs: Tensor) -> Tensor:
        return settled.loss(outputs.view(shape), y, _SMOOTHING)

    history = History()
    with (
        torch.no_grad(),
        torch.autocast(device_of(model).type, enabled=False),  # The solver needs full precision.
        tqdm(total=sweeps * 2 * (model.n_inputs - 1), unit="pair", disable=not progress) as bar,
    ):
        sweeper = Sweeper(model, x, objective, steps, max_bond, cutoff)
        for _ in range(sweeps):
            started = time.perf_counter()
            sweeper.sweep(bar.update)
            model.set_flat_cores(sweeper.cores())
            if not history:
                record(model, settled, source, [sketch_of(source)])
                is_seen = warn_if_seen(model, held_out, ALONE)
            validated = measure(model, held_out, settled) if held_out else None
            history.add(measure(model, source, settled), validated, is_seen)
            history.seconds.append(time.perf_counter() - started)
            bar.set_postfix_str(history.latest())
    return history


class _Site(NamedTuple):
    """A site that is not being optimized, seen from the end of the chain that it lies towards."""

    core: Tensor  # (outer, phys, inner)
    feature: Tensor  # (sample, phys)
    environment: Tensor  # (sample, inner): it and the sites outside it, contracted with the data.


class Sweeper:
    """A chain around a centre ``(left, phys, output, right)``, which always moves to the right.

    ``behind`` and ``ahead`` hold the other sites from the ends inwards. Turning round swaps them.
    """

    def __init__(
        self, model: MPS, x: Inputs, loss: _Objective, steps: int, max_bond: int, cutoff: float
    ) -> None:
        self.loss, self.steps, self.max_bond, self.cutoff = loss, steps, max_bond, cutoff
        self.has_output, self.is_turned = bool(model.out_features), model.out_features == [0]
        self.diagnose = partial(likely_cause, model, x)
        embedded = model.embed(x)
        is_list = isinstance(embedded, list)
        features = embedded if is_list else list(embedded.transpose(0, 1).contiguous())
        cores, logs, _ = conditioned(model.flat_cores())  # Their scales need not fit the dtype.
        cores = [core.to(features[0].dtype).to(features[0].device) for core in cores]
        # The output joins the site before it; or, if it is first, the one after.
        position = model.out_features[0] - 1 if self.has_output else 0
        if self.is_turned:
            cores, features, position = mirrored(cores), features[::-1], len(features) - 1
        if self.has_output:
            self.center = torch.tensordot(cores[position], cores.pop(position + 1), 1)
        else:
            self.center = cores[0].unsqueeze(2)
        self.feature = features[position]
        self.behind: list[_Site] = []
        self.ahead: list[_Site] = []
        logs.append(self._whiten(cores[:position], features[:position]))
        logs.append(self._whiten(mirrored(cores[position + 1 :]), features[:position:-1]))
        self._rescale(sum(logs))

    def _whiten(self, cores: list[Tensor], features: list[Tensor]) -> float:
        """Cache the sites behind the centre, and turn. Returns the log scale that was left out."""
        carried, log_scale = self.center.new_ones(1, 1), 0.0
        for core, feature in zip(cores, features, strict=True):
            core, log = normalized(absorb(carried, core))
            state = _outer(self._environment(self.behind), feature) @ core.flatten(0, 1)
            forward, carried = _whitening(state)
            self.behind.append(_Site(core @ forward, feature, state @ forward))
            log_scale += log
        self.center, log = normalized(absorb(carried, self.center))
        self._turn()
        return log_scale + log

    def _rescale(self, log_scale: float) -> None:
        """Give the centre its scale back, unless the outputs would be too large to learn from."""
        left = _outer(self._environment(self.behind), self.feature)
        outputs = _outputs(left, self.center.flatten(0, 1), self._environment(self.ahead))
        scale = outputs.new_tensor(log_scale).exp()
        if log_scale < 0 or self.loss(outputs * scale) <= _HOPELESS * self.loss(outputs).abs():
            self.center = self.center * math.exp(log_scale)

    def _environment(self, side: list[_Site]) -> Tensor:
        return side[-1].environment if side else self.feature.new_ones(len(self.feature), 1)

    def _turn(self) -> None:
        self.behind, self.ahead, self.is_turned = self.ahead, self.behind, not self.is_turned
        self.center = self.center.transpose(0, 3)

    def _solved(self, block: Tensor, right: Tensor) -> Tensor:
        """Optimize ``(left * phys, output, right)``, leave a core behind, and return the rest."""
        left = _outer(self._environment(self.behind), self.feature)
        (to_left, from_left), (to_right, from_right) = _whitening(left), _whitening(right)
        left, block = left @ to_left, absorb(from_left, block) @ from_right.T
        if not block.isfinite().all():
            raise TrainingError(f"the outputs are NaN or infinite. {self.diagnose()}")
        block = _minimize(left, block, right @ to_right, self.loss, self.steps)
        u, spectrum, _ = thin_svd(block.flatten(1))
        rule = Truncation(rank=self.max_bond, cutoff=self.cutoff * float(spectrum[0]))
        u = u[:, : rule.n_kept(spectrum)]
        core = (to_left @ u).unflatten(0, (len(self.center), -1))
        self.behind.append(_Site(core, self.feature, left @ u))
        return absorb(u.T, block) @ to_right.T

    def sweep(self, after_pair: Callable[[], object]) -> None:
        """Go to both ends and back, and optimize the centre together with each next site."""
        ahead, behind = len(self.ahead), len(self.behind)
        for leg, n_moves in enumerate((ahead, ahead + behind, behind)):
            if leg:
                self._turn()
            for _ in range(n_moves):
                core, feature, _environment = self.ahead.pop()
                block = self.center.flatten(0, 1) @ core.flatten(0, 1).T
                rest = self._solved(block, _outer(self._environment(self.ahead), feature))
                self.center = rest.unflatten(2, core.shape[:2]).permute(0, 3, 1, 2)
                self.feature = feature
                after_pair()

    def cores(self) -> list[Tensor]:
        """Return the chain. An output gets its own core, after the centre."""
        middle = [self.center[:, :, 0]]
        if self.has_output:
            rest = self._solved(self.center.flatten(0, 1), self._environment(self.ahead))
            middle = [self.behind.pop().core, rest]
        behind, ahead = ([site.core for site in side] for side in (self.behind, self.ahead))
        cores = [*behind, *middle, *mirrored(ahead)]
        return mirrored(cores) if self.is_turned else cores


def _outer(a: Tensor, b: Tensor) -> Tensor:
    return (a.unsqueeze(2) * b.unsqueeze(1)).flatten(1)


def _whitening(features: Tensor) -> tuple[Tensor, Tensor]:
    """Return ``W`` such that ``features @ W`` is about uncorrelated with variance 1, and its inverse."""
    values, vectors = torch.linalg.eigh(widened(features.T @ features) / len(features))
    roots = (values.clamp(min=0) + _RIDGE * values[-1] + 1e-60).sqrt()
    forward, inverse = (vectors / roots).to(features.dtype), (vectors * roots).T.to(features.dtype)
    return forward.to(features.device), inverse.to(features.device)


def _outputs(left: Tensor, block: Tensor, right: Tensor) -> Tensor:
    """``(n, l)``, ``(l, c, r)`` and ``(n, r)`` give ``(n, c)``."""
    matrix, chunks = block.flatten(1), zip(left.split(_CHUNK), right.split(_CHUNK), strict=True)
    shape = block.shape[1:]
    return torch.cat([(a @ matrix).unflatten(1, shape).mul_(b[:, None]).sum(2) for a, b in chunks])


def _pull_back(left: Tensor, grad: Tensor, right: Tensor) -> Tensor:
    total = left.new_zeros(left.shape[1], grad.shape[1] * right.shape[1])
    for a, g, b in zip(left.split(_CHUNK), grad.split(_CHUNK), right.split(_CHUNK), strict=True):
        total.addmm_(a.T, _outer(g, b))
    return total.unflatten(1, (grad.shape[1], -1))


def _step_length(loss: _Objective, outputs: Tensor, change: Tensor) -> float:
    """Return Newton's step along ``change``, halved until the loss falls."""
    length = outputs.new_zeros((), requires_grad=True)
    with torch.enable_grad():
        start = loss(outputs + length * change)
        (slope,) = torch.autograd.grad(start, length, create_graph=True)
        curvature = float(torch.autograd.grad(slope, length)[0]) if slope.requires_grad else 0.0
    step = -float(slope) / curvature if curvature > 0 else 1.0
    halved = (step / 2**i for i in range(12))
    return next((step for step in halved if loss(outputs + step * change) < start), 0.0)


def _minimize(left: Tensor, block: Tensor, right: Tensor, loss: _Objective, n_steps: int) -> Tensor:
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
