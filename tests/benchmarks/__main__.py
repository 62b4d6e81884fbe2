"""Prints the tables of docs/performance.md. Run nothing else meanwhile."""

import argparse
import importlib
import subprocess
import sys
import time
import warnings

import torch

from tests.benchmarks.timing import hardware

PARTS = [
    "mps.speed",
    "scan.speed",
    "chains.speed",
    "mps.resources",
    "rpn.speed",
    "rpn.kan",
    "rpn.resources",
    "rpn.pairs",
    "models.speed",
    "models.operations",
    "models.linear",
    "kernels.peak",
    "kernels.launches",
    "workflows.speed",
]

parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
parser.add_argument("--device", default="cpu", help="on cuda, only mps.speed and rpn.speed run")
args = parser.parse_args()


def run(part):
    warnings.simplefilter("ignore")
    module, name = part.split(".")
    torch.manual_seed(2718)
    getattr(importlib.import_module(f"tests.benchmarks.{module}"), name)(args.device)


if len(args.parts) == 1:
    run(*args.parts)
else:
    print(hardware(args.device), flush=True)
    started = time.perf_counter()
    # Each part gets a new process: memory that an earlier one freed would change the peers' times.
    for part in args.parts or (PARTS if args.device == "cpu" else ["mps.speed", "rpn.speed"]):
        subprocess.run(
            [sys.executable, "-m", __package__, part, "--device", args.device], check=True
        )
    print(f"\n{(time.perf_counter() - started) / 60:.0f} minutes")
