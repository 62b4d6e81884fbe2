"""What torch lets users attach to a module after building it: ties, hooks, masks and wrappers.

A state dict shows none of these. Names here are *plain*: they skip ``torch.compile``'s wrappers.
"""

import copy
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.nn.utils.weight_norm import WeightNorm

from tnlib.checkpoint.files import Json

_COMPILED = "_orig_mod"  # The only child of a wrapper from torch.compile.
_HOOK_TABLES = [name for name in vars(nn.Module()) if "forward" in name or "backward" in name]
_KNOWN_HOOKS = (prune.BasePruningMethod, WeightNorm)
_REPARAMETRIZATIONS: dict[str, Callable[..., object]] = {
    "mask": prune.identity,
    "weight_norm": parametrizations.weight_norm,
    "weight_norm_hook": nn.utils.weight_norm,
}


def is_compiled(module: nn.Module) -> bool:
    return _COMPILED in module._modules


def uncompiled(module: Any) -> Any:
    """Return the module inside a wrapper from ``torch.compile``, and anything else as it is."""
    while isinstance(module, nn.Module) and is_compiled(module):
        module = module._modules[_COMPILED]
    return module


def running_eagerly(model: nn.Module) -> AbstractContextManager[object]:
    """Switch compilation off, for work on many short-lived copies that would each be compiled."""
    is_needed = any(map(is_compiled, model.modules()))  # Importing the compiler takes seconds.
    return torch.compiler.set_stance("force_eager") if is_needed else nullcontext()


def plain(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != _COMPILED)


def named_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """Return a module for each place. A wrapper comes just before what it wraps, with its name."""
    return [(plain(name), module) for name, module in model.named_modules(remove_duplicate=False)]


def in_own_names(model: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename a state dict with plain names, so that ``model.load_state_dict`` takes it."""
    own = {plain(name): name for name, _ in model.named_modules(remove_duplicate=False)}
    parts = [(*key.rpartition("."), tensor) for key, tensor in state.items()]
    return {f"{own.get(path, path)}.{name}".lstrip("."): it for path, _, name, it in parts}


def ties(model: nn.Module) -> list[list[str]]:
    """Return the names of each parameter or buffer that is registered more than once."""
    places: dict[int, list[str]] = defaultdict(list)
    for path, module in model.named_modules():
        for name, tensor in chain(module._parameters.items(), module._buffers.items()):
            if tensor is not None:
                places[id(tensor)].append(plain(f"{path}.{name}".lstrip(".")))
    return [names for names in places.values() if len(names) > 1]


def own_parameters(model: nn.Module) -> set[int]:
    """Return the ids of the parameters that are registered only once."""
    tied = {name for names in ties(model) for name in names}
    return {id(it) for name, it in model.named_parameters() if plain(name) not in tied}


def tie(model: nn.Module, names: list[str]) -> None:
    """Put the tensor that has the first name in the places of the others."""
    modules = dict(named_modules(model))
    (path, _, name), *others = [full.rpartition(".") for full in names]
    tensor = getattr(modules[path], name)
    for path, _, name in others:
        if getattr(modules[path], name).shape != tensor.shape:
            raise ValueError(f"{names} are tied, but differ in shape")
        setattr(modules[path], name, tensor)


def name_of(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)


def hook_names(module: nn.Module) -> list[str]:
    """Name the user's own code that runs when a module is called."""
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    is_generated = is_compiled(module) or isinstance(module, torch.jit.ScriptModule)
    if "forward" in vars(module) and not is_generated:
        hooks.append(module.forward)
    return [name_of(hook) for hook in hooks if not isinstance(hook, _KNOWN_HOOKS)]


def take_hooks(module: nn.Module, source: nn.Module) -> None:
    """Give a module the forward and backward hooks of the one that it replaces."""
    vars(module).update({name: copy.copy(vars(source)[name]) for name in _HOOK_TABLES})


def reparametrizations(model: nn.Module) -> list[dict[str, Json]]:
    """Describe torch's pruning masks and weight norms, which a file can rebuild."""
    found = []
    for path, module in model.named_modules():
        own: list[tuple[str, dict[str, Json]]] = []
        if not is_compiled(module) and parametrize.is_parametrized(module):
            for name, steps in module.parametrizations.items():  # type: ignore[union-attr,operator]
                if [type(step) for step in steps] == [parametrizations._WeightNorm]:
                    own.append(("weight_norm", {"name": name, "dim": steps[0].dim}))
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, WeightNorm):
                own.append(("weight_norm_hook", {"name": hook.name, "dim": hook.dim}))
            elif isinstance(hook, prune.BasePruningMethod):
                own.append(("mask", {"name": hook._tensor_name}))
        found += [{"module": plain(path), "kind": kind, "arguments": it} for kind, it in own]
    return found


def reparametrize(model: nn.Module, wanted: list[dict[str, Json]]) -> None:
    """Apply those of the described masks and weight norms that a model lacks."""
    modules, present = dict(named_modules(model)), reparametrizations(model)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # The hook form is deprecated.
        for item in wanted:
            if item not in present:
                _REPARAMETRIZATIONS[item["kind"]](modules[item["module"]], **item["arguments"])


def recompute_weights(model: nn.Module) -> None:
    """Update the weights that torch's hooks derive, which would be stale until the next call."""
    for module in model.modules():
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, _KNOWN_HOOKS):
                hook(module, ())


def copy_of[Module: nn.Module](
    model: Module, replacements: Mapping[Any, Any] | None = None
) -> Module:
    """Return a deep copy with all attachments. ``replacements`` stand for some modules or tensors."""
    memo: dict[int, Any] = {id(old): new for old, new in (replacements or {}).items()}
    for module in model.modules():
        memo[id(module._compiled_call_impl)] = None  # It would go on calling the original.
        for value in vars(module).values():
            if isinstance(value, Tensor) and not value.is_leaf:  # Such as a masked weight.
                memo[id(value)] = value.detach().clone()
    result = copy.deepcopy(model, memo)
    for module in filter(is_compiled, model.modules()):  # A wrapper's copy is built anew.
        wrapper = memo[id(module)]
        take_hooks(wrapper, module)
        vars(wrapper).update({**vars(module), **vars(wrapper)})  # Such as its provenance.
    for parameter in model.parameters():
        if id(parameter) in memo and memo[id(parameter)].requires_grad:
            for hook in (parameter._backward_hooks or {}).values():
                memo[id(parameter)].register_hook(hook)
    return result
