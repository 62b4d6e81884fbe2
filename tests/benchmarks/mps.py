"""MPSLayer beside TensorKrowch."""

import functools
import tempfile

import tensorkrowch as tk
import torch

import tnlib as tn
from tests.benchmarks.timing import (
    extra_memory,
    fastest,
    inference,
    matrix_product_rate,
    medians,
    ratio,
    table,
    training_step,
)
from tests.helpers import run_python

# inline_input, inline_mats and auto_unbind. The fastest is chosen for each row.
FLAGS = {
    "default": (False, False, False),
    "unbind": (False, False, True),
    "mats": (False, True, False),
    "inline": (True, True, False),
}
SIZES = [  # Inputs, d, bond, batch.
    (784, 3, 10, 64),
    (784, 3, 10, 512),
    (200, 2, 4, 32),
    (2000, 4, 4, 512),
    (2000, 2, 16, 128),
    (200, 4, 32, 32),
    (784, 3, 32, 64),
    (200, 2, 64, 512),
    (784, 3, 64, 32),
]
START = {"init_method": "randn_eye", "std": 1e-6}


def compare(run, n, d, bond, batch, device):
    x = tn.embeddings.poly(torch.rand(batch, n, device=device), d - 1)

    def peer(inline_input, inline_mats, auto_unbind):
        model = tk.models.MPSLayer(n + 1, d, 10, bond, device=device, **START)
        model.auto_unbind = auto_unbind
        options = {"inline_input": inline_input, "inline_mats": inline_mats}
        model.trace(x[:1], **options)
        return run(model, x, **options)

    # Its stacked forms hold a matrix for each site and sample, and auto_unbind gives each site a
    # gradient of that size. On large inputs they take minutes a step, so they are not tried there.
    held = batch * n * bond**2 * (device == "cpu")
    tried = {
        name: flags
        for name, flags in FLAGS.items()
        if flags[0] or (held * n < 5e9 if flags[2] else held < 1e8)
    }
    name, theirs = fastest({name: functools.partial(peer, *flags) for name, flags in tried.items()})
    ours = run(tn.models.MPSLayer(n + 1, d, 10, bond, device=device, **START), x)
    return name, *medians(ours, theirs, seconds=3 if bond == 10 else 1)


def speed(device):
    rate = matrix_product_rate(device)

    def rows(run, sizes, passes):
        for n, d, bond, batch in sizes:
            flags, ours, theirs = compare(run, n, d, bond, batch, device)
            share = passes * 2 * n * d * bond**2 * batch / ours / rate
            yield n, d, bond, batch, *ratio(ours, theirs), flags, f"{share:.0%}"

    header = [
        "inputs",
        "d",
        "bond",
        "batch",
        "tnlib, ms",
        "TensorKrowch, ms",
        "ratio",
        "its flags",
        f"share of {rate / 1e9:,.0f} GFLOP/s",
    ]
    sizes = SIZES if device == "cpu" else [SIZES[0], (784, 3, 64, 1024)]
    table("MPSLayer: a training step with plain Adam", header, rows(training_step, sizes, 3))
    table(
        "MPSLayer: inference",
        header,
        rows(inference, [(784, 3, 10, batch) for batch in (1, 64, 1000)], 1),
    )


def resources(device):
    def memory():
        for n, bond, batch in [(784, 10, 2048), (784, 40, 2048), (7840, 10, 2048)]:
            setup = (
                f"m, x = tn.models.MPSLayer({n + 1}, 3, 10, {bond}), torch.ones({batch}, {n}, 3)"
            )
            setup += "; m(x[:64]).sum().backward()"
            found = [
                extra_memory(setup, work) for work in ("m(x).sum().backward()", "inference(m, x)()")
            ]
            yield n, bond, batch, *[f"{value:.0f}" for value in (4e-6 * n * bond * batch, *found)]

    table(
        "MPSLayer: extra memory, MB",
        ["inputs", "bond", "batch", "batch x sites x bond", "training", "inference"],
        memory(),
    )
    code = """
        import time, torch
        torch.manual_seed(0)
        times = [time.perf_counter()]
        import tnlib as tn
        times.append(time.perf_counter())
        model = {}
        times.append(time.perf_counter())
        model(torch.rand{}).sum().backward()
        print(*[format(b - a, ".2f") for a, b in zip(times, [*times[1:], time.perf_counter()])])
    """
    builds = {
        "MPSLayer, 785 sites": ("tn.models.MPSLayer(785, 3, 10, 10)", (64, 784, 3)),
        "the 9,330-parameter RPN": ("tn.rpn.taylor_network()", (64, 784)),
    }
    with tempfile.TemporaryDirectory() as cache:
        rows = (
            [name, state, *run_python(code.format(*build), NUMBA_CACHE_DIR=cache).stdout.split()]
            for name, build in builds.items()
            for state in ("empty", "filled")
        )
        header = ["model", "kernel cache", "import after torch", "building", "first step"]
        table("Starting up, seconds", header, rows)
