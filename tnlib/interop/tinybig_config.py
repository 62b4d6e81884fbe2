"""Builds the model of a tinyBIG configuration file, and reads how it is to be trained."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from tnlib import rpn
from tnlib.checkpoint.files import PathLike
from tnlib.interop import tinybig_classes as classes
from tnlib.interop.config_files import Entries, as_number, read
from tnlib.interop.tinybig_classes import Kind, known
from tnlib.sizes import positive

MOST_HEADS, MOST_NUMBERS, _MOST_NESTED = 256, 10**9, 8
_SIDES = {
    "attribute": ("attribute", "attribute_interdependence", "column", "right"),
    "instance": ("instance", "instance_interdependence", "row", "left"),
}


def _configurations(path: PathLike) -> Entries:
    top = read(path)
    found = Entries(top.take("configurations"), top.place)
    top.finish()
    found.drop("device", "random_seed", "metric_configs", "output_configs")
    return found


def _made(kind: Kind, entries: Entries, **more: object) -> Any:
    arguments = kind.arguments(entries)
    entries.finish()
    try:
        return kind.build(**arguments, **more)
    except (TypeError, ValueError, ArithmeticError, RuntimeError) as error:
        raise ValueError(f"{entries.place}: {error}") from error


def _steps(entries: Entries, prefix: str) -> list[Any]:
    """Take steps that are given as words, or as objects."""
    given = entries.take(f"{prefix}_functions", [])
    words = [str(it) for it in (given if isinstance(given, list) else [given])]
    names = [
        it.removeprefix("torch.").removeprefix("nn.").removeprefix("functional.") for it in words
    ]
    found: list[Any] = [
        it.removeprefix("F.") for it in names if it != "batch_norm"
    ]  # tinyBIG skips it.
    is_list = isinstance(entries.left.get(key := f"{prefix}_function_configs"), list)
    table = classes.LISTED_STEPS if is_list else classes.STEPS
    for name, own in entries.objects(key, "function"):
        found.append(_made(known(table, "torch.nn", name, own.place), own))
    return found


def _expansion(name: str, entries: Entries, depth: int = 1) -> rpn.Expansion:
    kind = known(classes.EXPANSIONS, "tinybig", name, entries.place)
    more = {it: _steps(entries, it) for it in ("preprocess", "postprocess")}
    if parts := list(entries.objects("composition_function_configs", "function")):
        positive("the depth of nested expansions", depth, _MOST_NESTED)
        more["expansions"] = [_expansion(*it, depth + 1) for it in parts]
    return _made(kind, entries, **more)


def _interdependence(head: Entries, side: str) -> rpn.Interdependence | None:
    if (found := head.object(f"{side}_interdependence_configs", "function")) is None:
        return None
    name, entries = found
    kind = known(classes.INTERDEPENDENCES, "tinybig", name, entries.place)
    if (
        entries.take("interdependence_type", "instance" if "chain" in name else "attribute")
        not in _SIDES[side]
    ):
        raise ValueError(f"{entries.place} needs interdependence_type: {side}")
    entries.drop("b", "m", "chain_length", "require_data", "require_parameters")
    if not entries.left.get("normalization"):
        entries.drop("normalization", "normalization_mode")
    return _made(kind, entries)


def _head(entries: Entries, m: int, n: int) -> rpn.RPNHead:
    # As in tinyBIG, the layer's m and n replace the head's.
    entries.drop("m", "n", "l", "batch_num", "parameters_init_method")
    more: dict[str, Any] = {f"{it}_interdependence": _interdependence(entries, it) for it in _SIDES}
    more |= {
        "preprocess": _steps(entries, "input_process"),
        "postprocess": _steps(entries, "output_process"),
    }
    more["reconciliation"] = rpn.EyeReconciliation()  # Without one, the features pass through.
    if found := entries.object("data_transformation_configs", "function"):
        more["expansion"] = _expansion(*found)
    if found := entries.object("parameter_fabrication_configs", "function"):
        name, own = found
        if not isinstance(bias := own.take("enable_bias", False), bool):
            raise ValueError(f"enable_bias in {own.place} must be true or false, got {bias!r:.40}")
        more["bias"] = bias
        own.drop("require_parameters")
        more["reconciliation"] = _made(
            known(classes.RECONCILIATIONS, "tinybig", name, own.place), own
        )
    if found := entries.object("remainder_configs", "function"):
        name, own = found
        kind = known(classes.REMAINDERS, "tinybig", name, own.place)
        if not own.take("require_parameters", True) and kind.build is rpn.LinearRemainder:
            kind = classes.REMAINDERS["identityremainder"]
        more["remainder"] = _made(kind, own, activation=_steps(own, "activation"))
    if _fusion(entries, "channel_fusion_configs") != "mean":
        raise ValueError(f"{entries.place}: tnlib always averages the channels")
    channels = entries.take("channel_num", 1)
    return _made(Kind(lambda: rpn.RPNHead(m, n, channels=channels, **more)), entries)


def _fusion(entries: Entries, key: str) -> Any:
    if (found := entries.object(key, "function")) is None:
        return "mean"
    name, own = found
    own.drop("dims", "require_parameters")
    own.finish()
    return known(classes.FUSIONS, "tinybig", name, own.place)


def _repeated(entries: Entries, count_key: str, kind: str) -> list[Entries]:
    """Take a list of layers or heads, each as often as its allocation says."""
    found = list(entries.objects(f"{kind}_configs", kind))
    count, given = entries.take(count_key, None), entries.take(f"{count_key}_alloc", None)
    if given is None:
        given = [count] if count is not None and len(found) == 1 else [1] * len(found)
    repeats = [
        positive(f"{count_key} in {entries.place}", as_number(it), MOST_HEADS)
        for it in (given if isinstance(given, list) else [given])
    ]
    if not found or len(repeats) != len(found) or count not in (None, sum(repeats)):
        raise ValueError(
            f"{entries.place}: {count_key} and its allocation do not fit the {len(found)} {kind}s"
        )
    for name, own in found:
        known({f"rpn{kind}": None, kind: None}, "tinybig", name, own.place)
    positive(f"{count_key} in {entries.place}", sum(repeats), MOST_HEADS)
    return [
        Entries(own.left, own.place)
        for (_, own), times in zip(found, repeats, strict=True)
        for _ in range(times)
    ]


def _model(name: str, entries: Entries) -> rpn.RPN:
    known({"rpn": None}, "tinybig", name, entries.place)
    layers, n_heads = [], 0
    for layer in _repeated(entries, "depth", "layer"):
        m, n, heads = layer.take("m"), layer.take("n"), _repeated(layer, "width", "head")
        n_heads = positive("the number of heads", n_heads + len(heads), MOST_HEADS)
        layer.drop("parameters_init_method")
        layers.append(
            rpn.RPNLayer([_head(it, m, n) for it in heads], _fusion(layer, "head_fusion_configs"))
        )
        layer.finish()
    entries.finish()
    return rpn.RPN(layers)


def from_tinybig_config(path: PathLike) -> rpn.RPN:
    """Return a new model, on the CPU, as a tinyBIG configuration file describes it.

    The file is YAML or JSON. Its classes come from a fixed list, so it runs no code. Its device is
    ignored. ``load_tinybig`` fills the model with trained weights.

    Raises:
        ValueError: For an unknown class or key, which it names, or a file or model past the limits.
    """
    entries = _configurations(path)
    entries.drop("data_configs", "learner_configs")
    if (found := entries.object("model_configs", "model")) is None:
        raise ValueError(f"{path} lacks the key 'model_configs'")
    entries.finish()
    name, parameters = found
    with torch.device("meta"):
        sizes = _model(name, Entries(parameters.left, str(path))).state_dict().values()
    if (count := sum(it.numel() for it in sizes)) > MOST_NUMBERS:
        raise ValueError(
            f"the model in {path} holds {count:,} numbers; the limit is {MOST_NUMBERS:,}"
        )
    return _model(name, Entries(parameters.left, str(path)))


def _deferred(learner: Entries, kind: str, table: Mapping[str, Kind], *trial: object) -> Any:
    """Return a class with its arguments, which are tried on ``trial`` now."""
    if (found := learner.object(f"{kind}_configs", kind)) is None:
        return None
    name, entries = found
    own = known(table, "torch", name, entries.place)
    arguments = own.arguments(entries)
    for key in arguments.keys() & {"weight", "pos_weight"}:
        arguments[key] = torch.from_numpy(np.array(arguments[key], np.float32))
    _made(Kind(lambda: own.build(*trial, **arguments)), entries)
    return partial(own.build, **arguments)


def recipe_of(path: PathLike) -> dict[str, Any]:
    """Return the arguments of ``fit`` that a file gives."""
    entries, found = _configurations(path), {}
    if data := entries.object("data_configs", "data"):
        found["batch_size"] = data[1].take("train_batch_size", None)
    if learner := entries.object("learner_configs", "learner"):
        name, own = learner
        known({"backwardlearner": None}, "tinybig", name, own.place)
        found["epochs"], loss = own.take("n_epochs", None), _deferred(own, "loss", classes.LOSSES)
        weights = [torch.zeros(1, requires_grad=True)]
        found["optimizer"] = _deferred(own, "optimizer", classes.OPTIMIZERS, weights)
        found["scheduler"] = _deferred(
            own, "lr_scheduler", classes.SCHEDULERS, torch.optim.SGD(weights)
        )
        found["loss"] = loss and loss()
        own.finish()
    return {name: it for name, it in found.items() if it is not None}
