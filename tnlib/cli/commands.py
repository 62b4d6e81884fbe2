"""What each command does. Their docstrings are their help."""

import sys
import time
from argparse import Namespace
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

import tnlib as tn
from tnlib.checkpoint import files
from tnlib.cli import checkup
from tnlib.cli.inputs import Array, Splits, is_table, read_data, task_and_outputs
from tnlib.cli.speed import fastest_device
from tnlib.devices import usable
from tnlib.interop.tinybig_config import recipe_of
from tnlib.modules import n_parameters
from tnlib.provenance import TaskName
from tnlib.pruning.floors import SeenDataError
from tnlib.pruning.one_shot import kept_inputs_of
from tnlib.training import Evaluation
from tnlib.training.data import as_source
from tnlib.training.distributed import current_world
from tnlib.training.leakage import was_seen
from tnlib.training.tasks import infer_task

EMBEDDINGS = {
    "poly": lambda dim: tn.embeddings.Poly(dim - 1),
    "unit": tn.embeddings.Unit,
    "basis": tn.embeddings.Basis,
    "fourier": tn.embeddings.Fourier,
}


def _tables() -> ModuleType:
    return import_module("tnlib.cli.tables")  # It imports scikit-learn, which takes a second.


def _load(args: Namespace) -> Any:
    """Return the model in a file, or the estimator, which runs on the CPU and needs a CSV file."""
    model = tn.load(args.file)
    if not isinstance(model, nn.Module) and not is_table(args.data):
        raise ValueError(f"{args.file} is a model of a table, and {args.data} is no CSV file")
    if not isinstance(model, nn.Module) and isinstance(model, tn.MPSDensity):
        raise ValueError(
            f"{args.file} is a density, which has no commands; open it with tnlib.load"
        )
    return model


def _device(
    args: Namespace, model: nn.Module, splits: Splits, task: TaskName | None
) -> torch.device:
    if args.device:
        return usable(args.device)
    return fastest_device(model, splits.train, task, getattr(args, "batch_size", None))


def _check_output(args: Namespace) -> None:
    """Fail before the work, and not after it."""
    path = files.target_of(args.output)
    if path.exists() and not args.overwrite:
        raise FileExistsError(f"{args.output} exists; name another file, or pass --overwrite")
    data = Path(args.data).expanduser()
    if path.exists() and data.is_file() and path.samefile(data):
        raise FileExistsError(f"{args.output} is the data; name another file")
    path.parent.mkdir(parents=True, exist_ok=True)


def _mps(x: Array, n_outputs: int, bond_dim: int, embedding: nn.Module) -> tn.models.MPSLayer:
    return tn.models.MPSLayer(x.shape[1] + 1, None, n_outputs, bond_dim, embedding=embedding)


def _measured(model: nn.Module, splits: Splits, task: TaskName | None) -> tuple[str, Evaluation]:
    """Evaluate on the test split, or else on all data. Also returns what kind of data that is."""
    source = as_source(splits.test or splits.train, model)
    kind = "training " if was_seen(model, source) else "test " if splits.test else ""
    return kind, tn.evaluate(model, source, task=task)


def _finish(model: nn.Module, splits: Splits, args: Namespace) -> None:
    world = current_world()
    world.from_main(lambda: tn.save(model, args.output))
    if world.is_main:
        kind, result = _measured(model, splits, args.task)
        size = f"{n_parameters(model):,} parameters"
        print(f"{args.output}: {size}, {kind or 'training '}{result.headline}")


def _new_model(
    args: Namespace, x: Array, y: Array
) -> tuple[nn.Module, TaskName | None, dict[str, Any]]:
    """Return the model, its task if that is settled, and the arguments of ``fit`` that come with it."""
    if args.config:
        return tn.interop.from_tinybig_config(args.config), args.task, recipe_of(args.config)
    task, n_outputs = task_and_outputs(y, args.task)
    if args.model == "rpn":
        return tn.rpn.taylor_network([x.shape[1], 64, 64, n_outputs], r=args.rank), task, {}
    embedding = EMBEDDINGS[args.embedding or "poly"](3 if args.dim is None else args.dim)
    return _mps(x, n_outputs, 10 if args.bond_dim is None else args.bond_dim, embedding), task, {}


def train(args: Namespace) -> None:
    """Train a new model."""
    current_world().from_main(lambda: _check_output(args))
    if args.config and (args.embedding, args.dim, args.bond_dim) != (None,) * 3:
        raise ValueError("--config gives the model; leave --embedding, --dim and --bond-dim out")
    if is_table(args.data):
        if args.config:
            raise ValueError("--config takes a built-in data set, or an .npz file of x and y")
        return current_world().from_main(lambda: _tables().train(args))
    splits = read_data(args.data, args.root)
    if args.target is not None or args.ignore:
        raise ValueError("--target and --ignore are for CSV files")
    x, y = splits.train
    torch.manual_seed(args.seed)
    model, task, options = _new_model(args, x, y)
    if splits.test:  # Fails now, and not after training.
        infer_task(model, as_source(splits.test, model), options.get("loss"), task)
    options |= {
        name: it
        for name in ("epochs", "batch_size", "lr")
        if (it := getattr(args, name)) is not None
    }
    options["validation"] = splits.validation if args.validation is None else args.validation
    device = _device(args, model, splits, task)
    tn.fit(model, (x, y), task=task, device=device, progress=not args.quiet, **options)
    _finish(model, splits, args)


def prune(args: Namespace) -> None:
    """Make a model smaller."""
    world = current_world()
    world.from_main(lambda: _check_output(args))
    if not isinstance(model := _load(args), nn.Module):
        return world.from_main(lambda: _tables().prune(model, args))
    splits = read_data(args.data, args.root)
    model.to(_device(args, model, splits, args.task))
    options = {name: getattr(args, name) for name in ("max_params", "keep", "max_drop", "task")}
    options["bonds_only"] = args.bonds_only
    if args.retrain:
        options.update(epochs=args.epochs, progress=not args.quiet)
    run = tn.prune_and_retrain if args.retrain else tn.prune
    torch.manual_seed(args.seed)
    try:
        result = run(model, splits.train, validation=splits.validation, **options)
    except SeenDataError as error:
        raise ValueError(
            f"--max-drop needs unseen data, but {error.cause}. Train with --validation 0.1, or put "
            "other samples into the .npz file as x_val and y_val, or ask for a size with --keep"
        ) from error
    if world.is_main:
        print(result)
    _finish(result.model, splits, args)


def evaluate(args: Namespace) -> None:
    """Measure a model, on the test split if there is one."""
    if not isinstance(model := _load(args), nn.Module):
        return _tables().evaluate(model, args)
    splits = read_data(args.data, args.root)
    model.to(_device(args, model, splits, args.task))
    kind, result = _measured(model, splits, args.task)
    accuracy = "" if result.accuracy is None else f"{result.headline}, "
    print(f"{accuracy}loss {result.loss:.4g} on {result.n_samples:,} {kind}samples")


def predict(args: Namespace) -> None:
    """Write a CSV file's rows with a model's predictions."""
    _check_output(args)
    if files.target_of(args.output) == files.target_of(args.file):
        raise FileExistsError(f"{args.output} is the model; name another file")
    if isinstance(model := _load(args), nn.Module):
        raise ValueError(f"{args.file} is no model of a table; in Python, use tnlib.predict")
    _tables().predict(model, args)


def info(args: Namespace) -> None:
    """Describe a model file."""
    header, tensors = files.read(args.file)
    kind = "checkpoint of fit" if "training" in header else "model"
    n_bytes = Path(args.file).expanduser().stat().st_size
    print(f"{args.file}: {kind}, format {header.get('format', 1)}, {n_bytes:,} bytes")
    if header.get("architecture") is None:
        name = header.get("class")
        print(f"{name}: {len(tensors)} tensors and no architecture; load it with into=")
    elif isinstance(model := tn.load(args.file), nn.Module):
        print(f"{model}\n{n_parameters(model):,} parameters")
    elif isinstance(model, tn.MPSDensity):
        print(f"{model} of {len(model.columns_):,} columns\n{model.n_parameters():,} parameters")
    else:
        _tables().info(model)


def doctor(args: Namespace) -> None:
    """Check the kernels on each device, and time a training step there."""
    if failed := checkup.report():
        raise RuntimeError(f"these checks failed: {', '.join(failed)}")


def demo(args: Namespace) -> None:
    """Train, prune and retrain an MPS."""
    splits = read_data(args.data, args.root)
    x, y = splits.train
    task, n_outputs = task_and_outputs(y, args.task)
    torch.manual_seed(0)
    start = _mps(x, n_outputs, 10, tn.embeddings.Poly(degree=2))
    start.to(device := _device(args, start, splits, task))
    text = f"{args.data}: {len(x):,} training samples, on {device}."
    print(text, "The first run compiles a kernel.", flush=True)
    start.trace(torch.zeros(128, x.shape[1], device=device))
    model: nn.Module = start
    shows = sys.stderr.isatty()
    for stage in ("train", "prune", "retrain"):
        started = time.perf_counter()
        if stage == "train":
            tn.fit(model, splits.train, task=task, progress=shows)
        elif stage == "prune":
            model = tn.prune(model, splits.train, keep=0.2).model
        else:
            tn.fit(model, splits.train, task=task, epochs=6, teacher=start, progress=shows)
        seconds = time.perf_counter() - started
        kind, result = _measured(model, splits, task)
        metric, figure = result.headline.split()
        if stage == "train":
            print(f"{'stage':<10}{kind + metric:>18}{'parameters':>12}{'inputs':>8}{'seconds':>9}")
        sizes = f"{n_parameters(model):>12,}{len(kept_inputs_of(model) or ()):>8,}"
        print(f"{stage:<10}{figure:>18}{sizes}{seconds:>9.1f}", flush=True)
