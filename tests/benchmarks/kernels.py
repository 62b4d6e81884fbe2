"""How close the compiled kernels come to the rate of a large matrix product."""

import statistics
import time
from unittest import mock

import torch

import tnlib as tn
from tests.benchmarks.timing import matrix_product_rate, ms, table, training_step
from tests.helpers import Counting
from tnlib.kernels import jit

TREE = ([128, 64, 32, 16, 8, 4, 2, 1], [[2, 2, 8], *[[8, 8, 8]] * 7])
CASES = {  # A model, its input's shape, and the backward pass's arithmetic over the forward pass's.
    "chain: MPSLayer, bond 10": (lambda: tn.models.MPSLayer(785, 3, 10, 10), (64, 784, 3), 2),
    "chain: MPSLayer, bond 64": (lambda: tn.models.MPSLayer(201, 3, 10, 64), (512, 200, 3), 2),
    "chain: ConvMPS": (lambda: tn.models.ConvMPS(2, 8, 4, 4), (64, 2, 28, 28), 2),
    "bytecode: the 9,330-parameter RPN": (tn.rpn.taylor_network, (64, 784), 1),
    "bytecode: MPO": (lambda: tn.models.MPO(6, 4, 3, 16, "pbc"), (64, 6, 4), 2),
    "bytecode: Tree": (lambda: tn.models.Tree(*TREE), (64, 256, 2), 2),
    "bytecode: PEPS": (lambda: tn.models.PEPS(7, 7, 2, 2), (64, 49, 2), 2),
}


def _arithmetic(model, x):
    """Return the flops of all the plans that one call runs."""
    with mock.patch.object(tn.runtime, "run", wraps=tn.runtime.run) as run:
        model(x)
    calls = [(call.args[0].plan.program, len(call.args[1][0])) for call in run.call_args_list]
    return sum(step.op.flops(step, n) for program, n in calls for step in program.steps)


def _times(step):
    """Return the median time in the kernels forward, that backward, and that of the whole step."""
    launch, rows = jit.launch, []

    def timed(*args, **options):
        started = time.perf_counter()
        launch(*args, **options)
        own.append(time.perf_counter() - started)

    with mock.patch.object(jit, "launch", timed):
        for _ in range(100):
            own, started = [], time.perf_counter()
            step()
            middle = len(own) // 2
            rows.append((sum(own[:middle]), sum(own[middle:]), time.perf_counter() - started))
    return map(statistics.median, zip(*rows, strict=True))


def peak(device):
    rate = matrix_product_rate(device)

    def rows():
        for name, (build, shape, passes) in CASES.items():
            model, x = build(), torch.rand(shape)
            x.select(1 if x.ndim == 4 else -1, 0).fill_(1)
            least = _arithmetic(model, x) / rate
            (forward, backward, whole) = _times(training_step(model, x))
            shares = [f"{least / forward:.0%}", f"{passes * least / backward:.0%}"]
            yield name, ms(forward), shares[0], ms(backward), shares[1], ms(whole)

    header = ["kernel", "forward, ms", "share", "backward, ms", "share", "whole step, ms"]
    table(f"Kernels: their share of {rate / 1e9:,.0f} GFLOP/s", header, rows())


def launches(device):
    """Count what an accelerator would run, on the meta device."""
    import tensorkrowch as tk

    def row(name, model, x):
        y = x.new_empty(len(x), dtype=torch.long)
        model(x)
        with Counting() as counted:
            torch.nn.functional.cross_entropy(model(x), y).backward()
        return name, len(counted.sizes), f"{sum(counted.sizes) / 1e6:,.0f}"

    def rows():
        for bond, batch in [(10, 64), (50, 128)]:
            x = torch.empty(batch, 784, 3, device="meta")
            name = f"MPSLayer, 784 inputs, bond {bond}, batch {batch}"
            yield row(name, tn.models.MPSLayer(785, 3, 10, bond).to("meta"), x)
            peer = tk.models.MPSLayer(785, 3, 10, bond, device="meta")
            peer.trace(x[:1])
            yield row("the same in TensorKrowch", peer, x)
        yield row(
            "the 9,330-parameter RPN, batch 64", tn.rpn.taylor_network().to("meta"), x[:64, :, 0]
        )

    table(
        "The portable path: forward, loss and backward",
        ["model", "operations", "MB written"],
        rows(),
    )
