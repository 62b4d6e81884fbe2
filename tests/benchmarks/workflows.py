"""Whole jobs, and how they grow."""

import subprocess
import sys
import tempfile

import torch

import tnlib as tn
from tests.benchmarks.timing import medians, ms, table, training_step

QUIET = {"progress": False}


def _layer(n=784, bond=10):
    return tn.models.MPSLayer(n + 1, None, 10, bond, embedding=tn.embeddings.Poly(2), std=1e-3)


def _data(count, n=784):
    return torch.rand(count, n) * (torch.rand(count, n) < 0.2), torch.randint(10, (count,))


def _overhead():
    data = _data(12_800)
    for name, model, batch in [("MPSLayer", _layer(), 128), ("RPN", tn.rpn.taylor_network(), 64)]:
        step, n_steps = training_step(model, data[0][:batch]), len(data[0]) // batch
        jobs = (
            lambda m=model: tn.fit(m, data, epochs=1, **QUIET),
            lambda s=step, n=n_steps: [s() for _ in range(n)],
        )
        through, bare = medians(*jobs, seconds=2)
        yield (
            f"fit, {n_steps} steps of {name}",
            ms(through),
            f"{through / bare:.2f}x its bare steps with plain Adam",
        )


def _growth():
    step = training_step(_layer(), _data(64)[0])
    (base,) = medians(step)
    for name, model, x in [
        ("sites", _layer(7840), _data(64, 7840)[0]),
        ("batch", _layer(), _data(640)[0]),
    ]:
        (taken,) = medians(training_step(model, x))
        yield (
            f"a step at ten times the {name}",
            ms(taken),
            f"{taken / base:.1f}x the step at 784 sites, batch 64",
        )
    model, sets = _layer(), (_data(6400), _data(64_000))
    small, large = medians(
        *[lambda data=data: tn.fit(model, data, epochs=1, **QUIET) for data in sets]
    )
    yield "an epoch of 64,000 samples", ms(large), f"{large / small:.1f}x one of 6,400"
    x = _data(64)[0]
    tiny, usual = medians(
        *[lambda scale=scale: (model(x) * scale).sum().backward() for scale in (1e-39, 1.0)]
    )
    yield (
        "forward and backward with denormal gradients",
        ms(tiny),
        f"{tiny / usual:.2f}x with ordinary ones",
    )
    steps = {"a step": step, "a plain MLP's step": training_step(tn.baselines.mlp(), x)}
    jobs = [lambda step=step: [step() for _ in range(50)] for step in steps.values()]
    alone = medians(*jobs, seconds=1)
    spin = "import time\nend = time.time() + 30\nwhile time.time() < end: pass"
    with subprocess.Popen([sys.executable, "-c", spin]) as busy:
        crowded = medians(*jobs, seconds=3)
        busy.kill()
    for name, before, after in zip(steps, alone, crowded, strict=True):
        yield (
            f"{name} beside a busy process, mean of 50",
            ms(after / 50),
            f"{after / before:.1f}x alone",
        )


def _jobs(folder):
    model, data, machine = _layer(), _data(6400), tn.models.BornMachine(784, 2, 16)
    tn.fit(model, data, epochs=1, **QUIET)
    path = f"{folder}/model"
    known, short = torch.arange(784) < 392, (data[0][:2000, :100], data[1][:2000])
    jobs = {
        "prune without data": lambda: tn.prune(model, keep=0.5),
        "save": lambda: tn.save(model, path),
        "load": lambda: tn.load(path),
        "evaluate 6,400 samples": lambda: tn.evaluate(model, data),
        "a sweep, 100 sites, bond 16, 2,000 samples": lambda: tn.fit_sweeps(
            _layer(100), short, sweeps=1, **QUIET
        ),
        "Born machine, 784 sites, bond 16: a step at batch 512": training_step(
            machine, data[0][:512].round()
        ),
        "the same at bond 64": training_step(
            tn.models.BornMachine(784, 2, 64), data[0][:512].round()
        ),
        "Born machine: 1,000 samples": lambda: machine.sample(1000),
        "Born machine: inpaint 100 images": lambda: machine.inpaint(data[0][:100].round(), known),
    }
    for line in (
        f"info {path}",
        "demo",
        f"train --data digits -q --overwrite -o {path}",
        f"eval {path} --data digits",
    ):
        command = [sys.executable, "-m", "tnlib", *line.split()]
        jobs[f"`tnlib {line.split()[0]}`, with Python's start"] = lambda c=command: subprocess.run(
            c, check=True, capture_output=True
        )
    for name, job in jobs.items():
        yield name, ms(*medians(job, seconds=0, rounds=1 if "`" in name else 3)), ""


def speed(device):
    with tempfile.TemporaryDirectory() as folder:
        table(
            "Workflows",
            ["job", "ms", ""],
            (row for rows in (_overhead(), _growth(), _jobs(folder)) for row in rows),
        )
