"""RPN layers beside tinyBIG."""

import contextlib
import functools
import inspect
import itertools
import re

import numpy as np
import torch

import tnlib as tn
from tests import peers
from tests.benchmarks.timing import (
    extra_memory,
    inference,
    medians,
    ms,
    ratio,
    table,
    training_step,
)
from tests.contract.cases import EXPANSIONS, RECONCILIATIONS
from tests.helpers import run_python
from tnlib import rpn

UNPAIRED = {"ExtendedExpansion", "NestedExpansion", "LinearExpansion", "CombinatorialExpansion"}
UNPAIRED |= {name for name in EXPANSIONS if name.endswith(("Compression", "PatchExpansion"))}
THEIR_NAMES = {
    "b_spline": "bspline",
    "haar_wavelet": "harr_wavelet",
    "do_g_wavelet": "dog_wavelet",
    "eye": "constant_eye",
    "low_rank": "lorr",
}
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(10**10)}  # For glibc.
step = functools.partial(training_step, optimizer=torch.optim.AdamW)


def their_class(module, name):
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()
    stem, _, kind = words.rpartition("_")
    return getattr(module, f"{THEIR_NAMES.get(stem, stem)}_{kind}", None)


def _quickstart_steps(device):
    x, theirs = torch.randn(64, 784, device=device), peers.tinybig_taylor(peers.QUICKSTART)
    return step(rpn.taylor_network().to(device), x), step(theirs.to(device), x, device=device)


def speed(device):
    def rows():
        ours, theirs = _quickstart_steps(device)
        yield "784-64-64-10, 9,330 parameters", *ratio(*medians(ours, theirs, seconds=4))
        if device == "cuda":
            model = rpn.taylor_network().to(device)
            data = (torch.randn(6400, 784), torch.randint(10, (6400,)))
            epochs = (
                lambda: tn.fit(model, data, epochs=1, progress=False),
                lambda: [theirs() for _ in range(100)],
            )
            yield "the same, 100 steps through fit", *ratio(*medians(*epochs))
        else:
            code = "from tests.benchmarks import rpn; steps = rpn._quickstart_steps('cpu')"
            code += "; print(*rpn.medians(*steps, seconds=4))"
            times = run_python(code, **KEEP_FREED_MEMORY).stdout.split()[-2:]
            yield "the same, if malloc keeps all freed memory", *ratio(*map(float, times))
        for m, n, p, q in [
            (500, 60, 6, 167),
            (500, 60, 10, 8350),
            (784, 64, 8, 49),
            (784, 64, 4, 7693),
            (784, 64, 8, 38465),
            (784, 64, 32, 38465),
            (784, 64, 2, 16),
            (1000, 32, 4, 1001),
            (600, 42, 6, 600),
        ]:
            head = rpn.RPNHead(
                m,
                n,
                rpn.TaylorExpansion(postprocess="layer_norm"),
                rpn.DualLPHMReconciliation(p, q, 5),
                device=device,
            )
            data = torch.randn(64, m, device=device)
            peer = peers.tinybig_taylor([(m, n, p, q)]).to(device)
            yield (
                f"one head, {m} to {n}, p={p}, q={q}",
                *ratio(*medians(step(head, data), step(peer, data, device=device))),
            )

    table(
        "RPN: a training step at batch 64 with plain AdamW",
        ["model", "tnlib, ms", "tinyBIG, ms", "ratio"],
        rows(),
    )


def kan(device):
    import inkan

    def rows():
        for dims, batch in [
            *itertools.product([[784, 64, 10]], [64, 512]),
            ([32, 128, 128, 4], 256),
        ]:
            x = torch.rand(batch, dims[0]) * 2 - 1
            steps = [training_step(it, x) for it in (rpn.kan(dims), inkan.KANNetwork(dims))]
            yield "-".join(map(str, dims)), batch, *ratio(*medians(*steps, seconds=2))

    header = ["widths", "batch", "tnlib, ms", "inkan, ms", "ratio"]
    table("KAN: a training step with plain Adam", header, rows())


def resources(device):
    builds = {
        "the 9,330-parameter network": "tn.rpn.taylor_network()",
        "the same in tinyBIG": "peers.tinybig_taylor(peers.QUICKSTART)",
        "order 3, 784 to 64, tensor train": (
            "tn.rpn.RPNHead(784, 64, tn.rpn.TaylorExpansion(3, postprocess='layer_norm'), "
            "tn.rpn.TensorTrainReconciliation())"
        ),
    }
    setup = "from tests import peers; m, x = {}, torch.randn(64, 784)"
    setup += "; training_step(tn.rpn.taylor_network([64, 64]), x[:, :64])()"
    rows = (
        [name, f"{extra_memory(setup.format(build), 's = training_step(m, x); s(); s()'):.0f}"]
        for name, build in builds.items()
    )
    table("RPN: extra memory of training at batch 64", ["model", "MB"], rows)


def _pair(first, second, m, n):
    """Return our time and tinyBIG's for a training step, or for inference if the weight is fixed."""
    peer, kind, x = peers.tinybig(), RECONCILIATIONS[second], torch.randn(64, m)
    options = {"hidden_dim": 16} if "hidden_dim" in inspect.signature(kind).parameters else {}
    ours = rpn.RPNHead(m, n, EXPANSIONS[first](), kind(**options), bias=True)
    with contextlib.redirect_stdout(None):
        expansion = their_class(peer.expansion, first)()
    reconciliation = their_class(peer.reconciliation, second)(enable_bias=True, **options)
    other = peers.tinybig_model([(m, n, expansion, reconciliation, {})])
    run = training_step if other(x).requires_grad else inference
    return medians(run(ours, x), run(other, x), seconds=0.03, rounds=5)


def pairs(device):
    """Time every expansion with every reconciliation that tinyBIG has too."""
    firsts = EXPANSIONS.keys() - UNPAIRED
    seconds = [
        name for name in RECONCILIATIONS if their_class(peers.tinybig().reconciliation, name)
    ]
    grid = sorted(itertools.product(firsts, seconds))
    times = [
        {pair: _pair(*pair, 96, 32) for pair in grid},
        {pair: _pair(*pair, 768, 256) for pair in grid if pair[0] != "TaylorExpansion"},
    ]

    def cells(found, position, name):
        own = [value for pair, value in found.items() if pair[position] == name]
        if not own:
            return ["", ""]
        low, middle, high = np.quantile([theirs / ours for ours, theirs in own], [0, 0.5, 1])
        return [ms(np.median(own, 0)[0]), f"{middle:.1f}x ({low:.1f} to {high:.1f})"]

    for position, (kind, other) in enumerate(
        itertools.permutations(["expansion", "reconciliation"])
    ):
        table(
            f"RPN: each {kind} over every {other}, a training step at batch 64",
            [kind, "96 to 32, ms", "ratio", "768 to 256, ms", "ratio"],
            (
                [name, *[cell for found in times for cell in cells(found, position, name)]]
                for name in sorted({pair[position] for pair in grid})
            ),
        )
