"""Turns the linear layers and convolutions of a trained network into tensor networks."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Literal, get_args

import torch
from torch import nn
from tqdm import tqdm

from tnlib.checkpoint.attachments import copy_of, named_modules, running_eagerly, take_hooks
from tnlib.modules import check_finite, check_module, n_parameters
from tnlib.provenance import Provenance, provenance_of, update_provenance
from tnlib.pruning.one_shot import budget_of, classifies, task_of
from tnlib.pruning.tensorizing import budget, formats, moments
from tnlib.pruning.tensorizing.fitting import Fitter, metric_of
from tnlib.pruning.tensorizing.formats import Option
from tnlib.pruning.tensorizing.layers import Dense, find_dense
from tnlib.pruning.tensorizing.lockstep import replace_in_turn
from tnlib.sizes import positive
from tnlib.training.data import as_source
from tnlib.training.pretrained import without_caches
from tnlib.training.tasks import TaskName, check_task_name

Structure = Literal["auto", "low_rank", "mpo"]


def tensorize(
    module: nn.Module,
    data: object = None,
    *,
    rank: int | None = None,
    max_params: int | None = None,
    keep: float | None = None,
    structure: Structure = "auto",
    layers: Sequence[str] | None = None,
    n_cores: int | None = None,
    task: TaskName | None = None,
    progress: bool = True,
    verbose: bool = False,
) -> nn.Module:
    """Return a smaller copy of a module, whose linear layers and convolutions are factorized.

    It takes ``nn.Linear``, ``nn.Conv2d`` and GPT-2's ``Conv1D``. They share the budget by their effect
    on the outputs. A layer stays dense if that is best, unless ``layers`` names it.

    Args:
        module: Any module, such as one from Hugging Face or timm. It stays as it is.
        data: As for ``fit``, with no need for targets. With it, much less accuracy is lost. About
            4,000 samples are used, or fewer large ones: 16,000 tokens for GPT-2.
        rank: The largest bond.
        max_params: The most parameters that the whole result may have.
        keep: The same as a fraction of the module's size.
        structure: ``"low_rank"`` for ``LowRankLinear`` and ``LowRankConv2d``, ``"mpo"`` for
            ``MPOLinear``, or ``"auto"`` for whichever loses less in each layer.
        layers: The names of the layers to convert. By default, all may be.
        n_cores: See ``MPOLinear``. Giving it means ``structure="mpo"``.
        task: As for ``prune``.
        progress: Whether to show progress bars.
        verbose: Whether to print each layer's form, size and error.

    Example:
        >>> import torch, tnlib as tn
        >>> dense = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.Linear(128, 128))
        >>> small = tn.tensorize(dense, torch.rand(256, 64), keep=0.5, progress=False)
        >>> small(torch.rand(3, 64)).shape
        torch.Size([3, 128])
    """
    check_module(module)
    check_finite(module)
    check_task_name(task)
    size = budget_of(module, max_params, keep)
    if size is None and rank is None:
        raise ValueError("give a target: rank, max_params or keep")
    rank = None if rank is None else positive("rank", rank)
    if structure not in get_args(Structure) or (n_cores is not None and structure == "low_rank"):
        raise ValueError(
            f"structure must be one of {get_args(Structure)}, and fit n_cores; got {structure!r}"
        )
    structure = structure if n_cores is None else "mpo"
    with torch.inference_mode(False), running_eagerly(module), torch.random.fork_rng(devices=[]):
        model = _working_copy(module)
        dense = find_dense(model, layers, only_mpo=structure == "mpo")
        n_fixed = n_parameters(module) - sum(layer.weight.numel() for layer in dense)
        if size is not None and size <= n_fixed:  # Before any of the work.
            raise budget.too_small(size, n_fixed, n_fixed)
        batches, measured = [], {}
        if data is not None:
            source = as_source(data, model, makes_labels=False)
            batches = moments.sample_batches(model, dense, source)
            is_classifier = classifies(model, task_of(model, source, None, task), task)
            measured = moments.measure(model, dense, batches, is_classifier, progress)
        bar = tqdm(dense, "choosing", unit="layer", disable=not progress)
        forms = {it: _options(it, measured, structure, rank, n_cores) for it in bar}
        forms = budget.on_one_scale(forms, measured)
        options = [own if layers else _beside_dense(it, own, rank) for it, own in forms.items()]
        chosen = dict(zip(dense, budget.choose(options, size, n_fixed), strict=True))
        changing = [layer for layer in dense if chosen[layer].format != "dense"]
        if not changing:
            raise ValueError("no layer gets smaller at this target; lower it, or name the layers")
        # The others run several times in a call, or not in every one.
        in_turn = [
            it for it in changing if it in measured and len(measured[it].weights) == len(batches)
        ]
        with tqdm(None, "fitting", len(changing), unit="layer", disable=not progress) as fitted:
            fitter = Fitter(chosen, measured, n_cores, fitted)
            new = {layer: fitter.alone(layer) for layer in changing if layer not in in_turn}
            for layer in in_turn:
                del measured[layer].inputs  # They are measured again, as the layers before change.
            new = replace_in_turn(model, batches, in_turn, fitter.after_others, new)
        result = _with_layers(module, {layer.name: it for layer, it in new.items()})
    if task is not None:
        update_provenance(result, task=task)
    if verbose:
        print(_report(chosen, fitter.errors))
    return result


def _working_copy(module: nn.Module) -> nn.Module:
    """Return a frozen copy that shares the weights, unless they are in half precision."""
    shared = {it: nn.Parameter(it.detach(), requires_grad=False) for it in module.parameters()}
    model = copy_of(module, shared).eval()
    without_caches(model)
    is_half = any(it.dtype in (torch.float16, torch.bfloat16) for it in model.parameters())
    return model.float() if is_half else model


def _options(
    layer: Dense,
    measured: Mapping[Dense, moments.Measured],
    structure: Structure,
    rank: int | None,
    n_cores: int | None,
) -> list[Option]:
    metric = metric_of(layer, measured, moments.RIDGE_TO_COMPARE)
    found = [] if structure == "mpo" else list(formats.low_rank_options(layer, metric, rank))
    if structure != "low_rank" and layer.takes_mpo:
        operators = formats.mpo_options(layer, metric, rank, n_cores)
        found += [it for it in operators if structure == "mpo" or it.size <= found[-1].size]
    return found


def _beside_dense(layer: Dense, options: Sequence[Option], rank: int | None) -> list[Option]:
    """Return the options that are smaller than the dense weight, and that unless ``rank`` is smaller."""
    smaller = [it for it in options if it.size < layer.weight.numel()]
    is_capped = rank is not None and len(smaller) == len(options) > 0
    return smaller if is_capped else [*smaller, Option(layer.weight.numel(), 0.0, "dense")]


def _with_layers(module: nn.Module, layers: Mapping[str, nn.Module]) -> nn.Module:
    """Return a copy in which some layers are replaced, and keep their hooks, mode and provenance."""
    parts = dict(named_modules(module))
    for name, new in layers.items():
        old, weight = parts[name], parts[name].get_parameter("weight")
        take_hooks(new.to(weight.dtype).train(old.training), old)
        for key, parameter in new.named_parameters():
            parameter.requires_grad_(
                (old.get_parameter(key) if key == "bias" else weight).requires_grad
            )
        check_finite(new)
    converted = copy_of(module, {parts[name]: new for name, new in layers.items()})
    copies = dict(named_modules(converted))
    for name, part in named_modules(module):
        if (facts := provenance_of(part)) != Provenance():
            update_provenance(copies[name], **asdict(facts))
    return converted


def _report(chosen: Mapping[Dense, Option], errors: Mapping[Dense, float]) -> str:
    width = max(5, *[len(layer.name) for layer in chosen])
    lines = [f"{'layer':{width}}  {'form':9}{'rank':>6}{'before':>12}{'after':>12}{'error':>8}"]
    for layer, (size, _, form, rank) in chosen.items():
        sizes = f"{rank or '':>6}{layer.weight.numel():>12,}{size:>12,}"
        lines.append(f"{layer.name:{width}}  {form:9}{sizes}{errors.get(layer, 0):>8.3f}")
    return "\n".join(lines)
