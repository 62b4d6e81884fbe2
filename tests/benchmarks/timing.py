"""Times competitors side by side, and prints tables."""

import argparse
import platform
import statistics
import time
import warnings
from pathlib import Path

import torch

from tests.helpers import run_python


def _once(function):
    started = time.perf_counter()
    function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def medians(*functions, seconds=0.3, rounds=3):
    """Return the median time of each. They take turns, so that noise hits all alike."""
    times = [[] for _ in functions]
    for function in functions:
        _once(function)
    for _ in range(rounds):
        for function, own in zip(functions, times, strict=True):
            started = time.perf_counter()
            own.append(_once(function))
            while time.perf_counter() - started < seconds / rounds:
                own.append(_once(function))
    return [statistics.median(own) for own in times]


def fastest(candidates):
    """Return the name and function of the fastest of several, each built only for its trial."""
    best = None
    for name, build in candidates.items():
        function = build()
        first = _once(function)
        taken = first if best and first > 4 * best[0] else min(_once(function) for _ in range(2))
        best = min(best, (taken, name, function)) if best else (taken, name, function)
    return best[1:]


def training_step(model, x, optimizer=torch.optim.Adam, **options):
    """Return forward, loss, backward and a plain optimizer's step, as one function."""
    with torch.no_grad():
        output = model(x, **options)  # The peers make their final parameters here.
    updater = optimizer(model.parameters(), lr=1e-6)
    is_logits = output.ndim == 2 and output.shape[1] > 1
    labels = (
        torch.randint(output.shape[1], (len(output),), device=output.device) if is_logits else None
    )

    def step():
        updater.zero_grad()
        y = model(x, **options)
        (
            torch.nn.functional.cross_entropy(y, labels) if is_logits else y.square().mean()
        ).backward()
        updater.step()

    return step


def inference(model, x, **options):
    return torch.no_grad()(lambda: model(x, **options))


def matrix_product_rate(device):
    """Return the flops per second of a large float32 matrix product."""
    a = torch.randn(2048, 2048, device=device)
    return 2 * 2048**3 / medians(lambda: a @ a, seconds=1)[0]


def extra_memory(setup, work):
    """Return how many MB ``work`` adds to the peak memory of a new process, after ``setup``."""
    code = f"""
import re, torch, tnlib as tn
from tests.benchmarks.timing import *
{setup}
def read(name): return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
open("/proc/self/clear_refs", "w").write("5")
before = read("VmRSS")
{work}
print((read("VmHWM") - before) / 1000)
"""
    return float(run_python(code).stdout.split()[-1])


def hardware(device):
    info = Path("/proc/cpuinfo")
    names = (
        [line.split(": ")[1] for line in info.read_text().splitlines() if "model name" in line]
        if info.exists()
        else []
    )
    name = (
        torch.cuda.get_device_name()
        if device == "cuda"
        else names[0]
        if names
        else platform.processor()
    )
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{name}, {torch.get_num_threads()} threads ({capability}), torch {torch.__version__}"


def ms(seconds):
    value = seconds * 1e3
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def ratio(ours, theirs):
    """Return the cells for two times and their ratio."""
    return [ms(ours), ms(theirs), f"{theirs / ours:.{0 if theirs >= 19.5 * ours else 1}f}x"]


def table(title, header, rows):
    """Print a Markdown table, row by row as they are measured."""
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def print_parts(module, description, parts):
    """Print the tables that the command line names. A part is ``rows(root)`` and its header."""
    command = f"python -m tests.benchmarks.{module}"
    parser = argparse.ArgumentParser(prog=command, description=description)
    parser.add_argument("parts", nargs="*", default=parts, help=", ".join(parts))
    parser.add_argument("--root", type=Path, default="data", help="where data sets are kept")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    for name in args.parts:
        rows, header = parts[name]
        table(name, header, rows(args.root))
