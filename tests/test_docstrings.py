"""Every public name has a docstring, and so a place in the API reference."""

import inspect
from functools import cached_property

import pytest

import tnlib as tn

EXPORTED = [getattr(tn, name) for name in tn.__all__]
MODULES = [tn, tn.graph, tn.training, tn.pruning, *filter(inspect.ismodule, EXPORTED)]


def public(module):
    """Return what ``__all__`` lists, or else what the module defines without an underscore."""
    own = [name for name, it in vars(module).items() if inspect.getmodule(it) is module]
    names = getattr(module, "__all__", [name for name in own if name[0] != "_"])
    return {name: getattr(module, name) for name in names}


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("tnlib.")


def undocumented_members(kind):
    """A method that overrides another may leave the docstring to that one."""
    for base in filter(is_ours, kind.__mro__):
        for name, member in vars(base).items():
            is_code = inspect.isroutine(member) or isinstance(member, property | cached_property)
            versions = [vars(it)[name] for it in kind.__mro__ if name in vars(it)]
            if is_code and name[0] != "_" and not any(it.__doc__ for it in versions):
                yield f"{base.__name__}.{name}"


def has_docstring(name, thing):
    """Dataclasses and named tuples put their signature where a docstring is missing."""
    return bool(thing.__doc__) and not thing.__doc__.startswith(f"{name}(")


@pytest.mark.parametrize("module", MODULES, ids=lambda it: it.__name__)
def test_every_public_name_and_member_has_a_docstring(module):
    missing = {name for name, thing in public(module).items() if not has_docstring(name, thing)}
    for kind in filter(inspect.isclass, public(module).values()):
        missing.update(undocumented_members(kind))
    assert not missing, ", ".join(sorted(missing))
