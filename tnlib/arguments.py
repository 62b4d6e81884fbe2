"""The arguments from which a module can be built again, as a checkpoint saves them."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

Reader = Callable[[Any], object]  # From a module to the present value of one argument.


def saved(*names: str | Mapping[str, Reader], **readers: Reader | None) -> dict[str, Reader]:
    """Declare a class's ``saved_arguments``, if its constructor's signature does not tell them.

    Args:
        names: Arguments that are attributes of the same names, or a base class's declaration.
        readers: For any other argument, a function of the module. None leaves one out, and so does
            a result of ``...``.

    Example:
        >>> chain = saved("n_features", "boundary", "bond_dim")
        >>> list(saved(chain, boundary=None, bond_dim=lambda model: model.bond_dim[0]))
        ['n_features', 'bond_dim']
    """
    found: dict[str, Reader] = {}
    for name in names:
        found |= {name: attrgetter(name)} if isinstance(name, str) else name
    return {name: read for name, read in (found | readers).items() if read is not None}


def unless_none(*names: str) -> dict[str, Reader]:
    """Declare arguments that a file leaves out while they are None, so that older releases open it."""

    def read(name: str, module: object) -> object:
        return ... if (value := getattr(module, name)) is None else value

    return {name: partial(read, name) for name in names}


def arguments_of(module: nn.Module) -> dict[str, Any]:
    """Return the constructor arguments of a module that this one's state dict loads into.

    They are its ``saved_arguments``, or else those that it stores under their own names. A reader
    raises ``ValueError`` if no arguments describe the module any more.
    """
    if declared := getattr(type(module), "saved_arguments", None):
        found = {name: it for name, read in declared.items() if (it := read(module)) is not ...}
    else:  # No property is read, since a user's may compute its value from the weights.
        kept = {**vars(module), **module._modules, **module._buffers, **module._parameters}
        found = {name: kept[name] for name in _parameter_names(type(module)) if name in kept}
    if isinstance(found.get("bias", False), Tensor | None):  # As in torch, the argument is a flag.
        found["bias"] = found["bias"] is not None
    return found


def _parameter_names(kind: type) -> tuple[str, ...]:
    """Name a constructor's parameters, with the base's if it passes ``**options`` on."""
    names: list[str] = []
    for base in kind.__mro__:
        if "__init__" in vars(base):
            parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
            names += [parameter.name for parameter in parameters]
            if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters):
                break
    return tuple(name for name in names if name not in ("device", "dtype"))
