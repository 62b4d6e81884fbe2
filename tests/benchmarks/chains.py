"""Chains other than the headline's: complex ones, unpacked ones, and those wired by hand."""

import tensorkrowch as tk
import torch

import tnlib as tn
from tests.benchmarks.models import hand_wired, sample
from tests.benchmarks.mps import START
from tests.benchmarks.timing import medians, ratio, table, training_step

N_STEPS, N_EPOCHS = 50, 10


def _layer(**options):
    return tn.models.MPSLayer(785, 3, 10, 10, **START, **options)


def _passes(model, x):
    """Return forward and backward alone."""
    parameters = list(model.parameters())

    def run():
        for parameter in parameters:
            parameter.grad = None
        model(x).real.square().mean().backward()

    return run


def _through_fit(model, shape):
    data = sample(64 * N_STEPS, shape), torch.randint(10, (64 * N_STEPS,))
    return lambda: tn.fit(model, data, epochs=N_EPOCHS, batch_size=64, lr=1e-6, progress=False)


def speed(device):
    def rows():
        x, count = sample(64, (784, 3)), N_STEPS * N_EPOCHS
        usual, of_complex = _passes(_layer(), x), _layer(dtype=torch.complex64)
        for name, job in {
            "complex cores": _passes(of_complex, x),
            "complex cores and inputs": _passes(
                of_complex, x * torch.randn_like(x).mul(1e-3j).exp()
            ),
            "`packed=False`": _passes(_layer(packed=False), x),
        }.items():
            times = medians(usual, job, seconds=1)
            yield f"forward and backward with {name}", *ratio(*times), "the usual chain"
        fused = training_step(_layer(), x, lambda it, lr: torch.optim.Adam(it, lr, fused=True))
        jobs = _through_fit(_layer(), (784, 3)), lambda: [fused() for _ in range(count)]
        through, bare = medians(*jobs, seconds=3)
        yield (
            "a step of `fit`",
            *ratio(bare / count, through / count),
            "a bare step with fused Adam",
        )
        for n in (30, 500):
            theirs = training_step(hand_wired(tk, n), sample(64, (n, 3)))
            ours, peer = medians(_through_fit(hand_wired(tn, n), (n, 3)), theirs, seconds=1)
            name = f"TensorKrowch's step on {n} sites wired by hand"
            yield name, *ratio(ours / count, peer), "a step of `fit` on the same"

    def turned():
        return ([name, second, other, first, times] for name, first, second, times, other in rows())

    table("Other chains, at batch 64", ["job", "ms", "compared with", "ms", "ratio"], turned())
