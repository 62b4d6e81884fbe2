"""What each command does."""

import sys
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from torch import nn

import tnlib as tn
from tnlib.checkpoint import files
from tnlib.cli.inputs import read_data
from tnlib.modules import n_parameters
from tnlib.training.cleaning import as_tensor
from tnlib.training.processes import current_world

_MOST_CLASSES = 10_000
EMBEDDINGS = {
    "poly": lambda dim: tn.embeddings.Poly(dim - 1),
    "unit": tn.embeddings.Unit,
    "basis": tn.embeddings.Basis,
    "fourier": tn.embeddings.Fourier,
}


def _device(args: Namespace) -> Any:
    return args.device or tn.best_device()


def _check_output(args: Namespace) -> None:
    """Fail before the work, and not after it."""
    path = Path(args.output).expanduser()
    if path.is_dir():
        raise IsADirectoryError(f"{args.output} is a folder; name a file")
    if path.exists() and not args.overwrite:
        raise FileExistsError(f"{args.output} exists; name another file, or pass --overwrite")
    if path.exists() and Path(args.data).is_file() and path.samefile(args.data):
        raise FileExistsError(f"{args.output} is the data; name another file")
    path.parent.mkdir(parents=True, exist_ok=True)


def _n_outputs(targets: Any, is_regression: bool) -> int:
    y = as_tensor(targets, "y")
    width = y[:1].numel()
    if is_regression or width != 1 or (y.is_floating_point() and (y != y.round()).any()):
        return width
    if y.max() >= _MOST_CLASSES:
        raise ValueError(
            f"labels must be below {_MOST_CLASSES:,}, got {int(y.max())}; for regression pass "
            "--regression"
        )
    return max(2, int(y.max()) + 1)


def _new_model(args: Namespace, x: Any, n_outputs: int) -> nn.Module:
    if args.model == "mps":
        embedding = EMBEDDINGS[args.embedding](args.dim)
        return tn.models.MPSLayer(
            x.shape[1] + 1, None, n_outputs, args.bond_dim, embedding=embedding
        )
    return tn.rpn.taylor_network([x.shape[1], 64, 64, n_outputs], r=args.rank)


def _summary(model: nn.Module, data: Any, name: str) -> str:
    return f"{n_parameters(model):,} parameters, {name} {tn.evaluate(model, data).headline}"


def _finish(model: nn.Module, splits: Any, output: str) -> None:
    world = current_world()
    world.from_main(lambda: tn.save(model, output))
    if world.is_main:
        print(
            f"{output}: "
            f"{_summary(model, splits.test or splits.train, 'test' if splits.test else 'training')}"
        )


def train(args: Namespace) -> None:
    current_world().from_main(lambda: _check_output(args))
    splits = read_data(args.data, args.root)
    x, y = splits.train
    y = y * 1.0 if args.regression else y
    torch.manual_seed(args.seed)
    model = _new_model(args, x, _n_outputs(y, args.regression))
    options = {
        "epochs": args.epochs,
        "batch_size": args.batch_size,
        "lr": args.lr,
        "progress": not args.quiet,
    }
    tn.fit(model, (x, y), device=_device(args), **options)
    _finish(model, splits, args.output)


def prune(args: Namespace) -> None:
    world = current_world()
    world.from_main(lambda: _check_output(args))
    model, splits = tn.load(args.file, _device(args)), read_data(args.data, args.root)
    target = {"max_params": args.max_params, "keep": args.keep, "max_drop": args.max_drop}
    torch.manual_seed(args.seed)
    if args.retrain:
        result: Any = tn.prune_and_retrain(
            model, splits.train, epochs=args.epochs, progress=not args.quiet, **target
        )
    else:
        result = tn.prune(model, splits.train, **target)
    if world.is_main:
        print(result)
    _finish(result.model, splits, args.output)


def evaluate(args: Namespace) -> None:
    model, splits = tn.load(args.file, _device(args)), read_data(args.data, args.root)
    result = tn.evaluate(model, splits.test or splits.train)
    accuracy = "" if result.accuracy is None else f"{result.headline}, "
    print(
        f"{accuracy}loss {result.loss:.4g} on {result.n_samples:,} "
        f"{'test ' * bool(splits.test)}samples"
    )


def info(args: Namespace) -> None:
    header, tensors = files.read(args.file)
    kind = "checkpoint of fit" if "training" in header else "model"
    print(
        f"{args.file}: {kind}, format {header.get('format', 1)}, "
        f"{Path(args.file).expanduser().stat().st_size:,} bytes"
    )
    if header.get("architecture") is None:
        print(
            f"{header.get('class')}: {len(tensors)} tensors and no architecture; load it with into="
        )
        return
    model = tn.load(args.file)
    print(f"{model}\n{n_parameters(model):,} parameters")


def demo(args: Namespace) -> None:
    splits = read_data(args.data, args.root)
    x, y = splits.train
    torch.manual_seed(0)
    embedding, progress = tn.embeddings.Poly(degree=2), sys.stderr.isatty()
    model: Any = tn.models.MPSLayer(
        x.shape[1] + 1, None, _n_outputs(y, False), 10, embedding=embedding
    ).to(_device(args))
    print(
        f"{args.data}: {len(x):,} training samples, on {_device(args)}. The first run compiles a "
        "kernel.",
        flush=True,
    )
    model.trace(torch.zeros(128, x.shape[1], device=_device(args)))
    measured = "test accuracy" if splits.test else "accuracy"
    print(f"{'stage':<10}{measured:>14}{'parameters':>12}{'seconds':>9}")
    for stage in ("train", "prune", "retrain"):
        started = time.perf_counter()
        if stage == "prune":
            model = tn.prune(model, splits.train, keep=1 / 3).model
        else:
            tn.fit(model, splits.train, epochs=10 if stage == "train" else 5, progress=progress)
        seconds = time.perf_counter() - started
        result = tn.evaluate(model, splits.test or splits.train)
        print(
            f"{stage:<10}{result.headline.split()[1]:>14}{n_parameters(model):>12,}{seconds:>9.1f}",
            flush=True,
        )
