"""Finds the Python state that ``contract()`` can read, so that a plan is replayed only while it holds.

The search starts at a method, and follows the names that its code mentions: to attributes, globals
and closures, through lists and dicts, and into the code of each function that it meets. It finds
more than one call reads, which at worst makes a call record again.
"""

import dis
import enum
import inspect
import logging
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache, partial
from numbers import Number
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tnlib.graph.axes import AbstractNode, Axis, is_node
from tnlib.graph.edge import Edge
from tnlib.graph.storage import is_network

CONSTANTS = (
    *(type(None), Number, str, bytes, range, enum.Enum, np.generic, np.dtype),
    *(torch.dtype, torch.device),
)
_LIBRARIES = {"tnlib", "torch", "numpy", *sys.stdlib_module_names} - {"__main__", "test"}
_ANY_ATTRIBUTE = {"getattr", "hasattr", "vars", "__dict__", "attrgetter", "asdict", "astuple"}
_UNSEEN_MODULES = {"random", "secrets", "time", "datetime", "numpy.random"}
_UNSEEN_NAMES = {"open", "globals", "getenv", "is_grad_enabled", "is_autocast_enabled"}
_IMPLICIT = {"__call__", "__getattr__", "__getitem__", "__iter__", "__len__", "__bool__", "forward"}
_GRAPH = {"_nodes", "_data_nodes", "_repeats", "_storage", "_recordings", "_revision"}
_MOST_OBJECTS = 10**6
_HEAP_TYPE = 1 << 9  # Py_TPFLAGS_HEAPTYPE


class Guard(NamedTuple):
    """One fact that a plan relies on: ``test(owner, key, value)`` is true while it holds."""

    test: Callable[[Any, Any, Any], bool]
    owner: Any
    key: Any
    value: Any


def hold(guards: Sequence[Guard]) -> bool:
    """Return whether everything is as it was found."""
    for test, owner, key, value in guards:  # noqa: SIM110 (all() takes twice as long)
        if not test(owner, key, value):
            return False
    return True


def _same(a: Any, b: Any) -> bool:
    if type(b) in (int, float, str):
        return type(a) is type(b) and a == b
    return a is b


def _entry(owner: Mapping[str, Any], key: str, value: Any) -> bool:
    return key in owner and (owner[key] is value or _same(owner[key], value))


def _absent(owner: Mapping[str, Any], key: str, _: None) -> bool:
    return key not in owner


def _slot(owner: Any, key: str, value: Any) -> bool:
    return _same(getattr(owner, key), value)


def _length(owner: Any, _: None, value: int) -> bool:
    return len(owner) == value


def _nodes(owner: list[object], ids: tuple[int, ...], value: list[object]) -> bool:
    if torch.compiler.is_compiling():  # Its own checks on ids are much cheaper than on objects.
        return tuple([id(node) for node in owner]) == ids
    return owner == value  # Nodes are equal only to themselves, and this is the fastest test.


def _items(owner: Any, _: None, value: list[Any]) -> bool:
    items = contents(owner)
    return len(items) == len(value) and (
        all(map(operator.is_, items, value)) or all(map(_same, items, value))
    )


def _layout(owner: Mapping[str, Any], key: str, value: tuple[Any, ...]) -> bool:
    found = owner.get(key)
    return isinstance(found, Tensor) and (found.shape, found.dtype, found.device) == value


def tied(network: nn.Module, path: Sequence[str], other: Sequence[str]) -> bool:
    """Test that two paths of attributes lead to one tensor."""
    return follow(network, path) is follow(network, other)


def follow(thing: Any, path: Sequence[str]) -> Any:
    for name in path:
        thing = getattr(thing, name, None)
    return thing


def contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _package(thing: Any) -> str:
    name = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__
    return (name or "").partition(".")[0]


@lru_cache(maxsize=4096)
def _mentions(code: CodeType) -> frozenset[str]:
    inner = [_mentions(it) for it in code.co_consts if isinstance(it, CodeType)]
    return frozenset(code.co_names).union(*inner)


class Search:
    """What a method of a network can read.

    Attributes:
        guards: Facts that cover all of it, if it is complete.
        is_complete: False if some of it cannot be watched, such as an array or a random generator.
        containers: The lists and dicts on the way, with the objects' own dicts of attributes.
    """

    def __init__(self, network: nn.Module, method: str, arguments: Sequence[Any]) -> None:
        self._network, self._names = network, {method}
        self._has_user_code = self._reads_any = False
        known = None
        while known != (known := (len(self._names), self._has_user_code, self._reads_any)):
            self.guards: list[Guard] = []
            self.containers: list[Any] = []
            self.is_complete = True
            # A guard keeps its object alive, and built-in code reads only a network's graph.
            kept = [a for a in arguments if self._has_user_code or not is_network(a)]
            self._visit_all([network, *kept])
        if not self._has_user_code:  # Built-in models hand out nothing else that they read.
            self.guards = [guard for guard in self.guards if guard.test is _nodes]
            self.is_complete = True

    def _visit_all(self, found: list[Any]) -> None:
        seen: dict[int, Any] = {}
        while found and len(seen) < _MOST_OBJECTS:
            thing = found.pop()
            if id(thing) not in seen:
                seen[id(thing)] = thing
                found += self._visit(thing)
        self.is_complete &= not found

    def _visit(self, thing: Any) -> Iterable[Any]:
        """Watch one object, and return those that it leads to."""
        if is_node(thing):
            own = [name for name in vars(thing) if name[0] != "_" and self._is_read(name)]
            return [thing.network, *[self._watch(vars(thing), name) for name in own]]
        if isinstance(thing, (*CONSTANTS, Tensor, logging.Logger)):
            return ()
        if isinstance(thing, Edge | Axis):
            return [thing.node1 if isinstance(thing, Edge) else thing.node]
        if isinstance(thing, FunctionType):
            return self._function(thing)
        if isinstance(thing, ModuleType):
            return self._module(thing)
        if isinstance(thing, type):
            return self._class(thing)
        if (parts := _parts_of(thing)) is not None:
            return parts
        if isinstance(thing, tuple | frozenset | list | dict | set | deque):
            return [*self._container(thing), *self._attributes(thing)]
        self.is_complete &= _is_plain(type(thing))
        return self._attributes(thing)

    def _is_read(self, name: str) -> bool:
        return name in self._names or (self._reads_any and not name.startswith("__"))

    def _watch(self, owner: Mapping[str, Any], name: str) -> Any:
        self.guards.append(
            Guard(_entry if name in owner else _absent, owner, name, owner.get(name))
        )
        return owner.get(name)

    def _watch_slot(self, owner: Any, name: str) -> Any:
        self.guards.append(Guard(_slot, owner, name, value := getattr(owner, name)))
        return value

    def _container(self, container: Any) -> list[Any]:
        items = contents(container)
        if not isinstance(container, tuple | frozenset):
            are_nodes = type(container) is list and all(is_node(it) for it in items)
            test, key = (_nodes, tuple(map(id, items))) if are_nodes else (_items, None)
            self.guards.append(Guard(test, container, key, items))
            self.containers.append(container)
        return items

    def _function(self, function: FunctionType) -> Iterator[Any]:
        if (function.__module__ or "").startswith("tnlib.graph"):
            return
        package, names = _package(function), _mentions(function.__code__)
        self._names |= names
        yield vars(function).get("__wrapped__")
        if package in _LIBRARIES:
            return
        self._has_user_code = True
        self._reads_any |= not names.isdisjoint(_ANY_ATTRIBUTE)
        self.is_complete &= names.isdisjoint(_UNSEEN_NAMES)
        yield from [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        for owner in (function.__globals__, vars(function)):
            yield from [self._watch(owner, name) for name in sorted(names & owner.keys())]
        yield from [sys.modules.get(name) for name in _imports(function.__code__)]
        for cell in function.__closure__ or ():
            if cell != type(cell)():  # It is not empty.
                yield self._watch_slot(cell, "cell_contents")

    def _module(self, module: ModuleType) -> list[Any]:
        self.is_complete &= module.__name__ not in _UNSEEN_MODULES
        names = sorted(name for name in self._names & vars(module).keys() if name[:2] != "__")
        if _package(module) not in _LIBRARIES:
            return [self._watch(vars(module), name) for name in names]
        return [it for it in map(vars(module).get, names) if isinstance(it, ModuleType | Mapping)]

    def _class(self, kind: type) -> Iterator[Any]:
        for base in kind.__mro__:
            if _package(base) not in _LIBRARIES:
                implicit = _IMPLICIT - {"forward"} if hasattr(kind, "_replay") else _IMPLICIT
                for name, value in vars(base).items():
                    is_data = not isinstance(value, FunctionType | property) and name[0] != "_"
                    if name in self._names or name in implicit or (self._reads_any and is_data):
                        yield self._watch(vars(base), name)
            elif not base.__module__.startswith(("tnlib.graph", "builtins")):
                is_ours = base is nn.Module or _package(base) == "tnlib"
                names = self._names if is_ours else self._names | _IMPLICIT
                members = [vars(base)[name] for name in names & vars(base).keys() - {"__init__"}]
                yield from [it for it in members if isinstance(it, FunctionType | property)]

    def _attributes(self, thing: Any) -> Iterator[Any]:
        kind, own = type(thing), getattr(thing, "__dict__", None)
        yield kind
        for name in _slots(kind):
            if self._is_read(name) and hasattr(thing, name):
                yield self._watch_slot(thing, name)
        if own is None:
            return
        self.containers.append(own)
        if self._reads_any:
            self.guards.append(Guard(_length, own, None, len(own)))
        if is_network(thing) and thing is not self._network:
            self._watch(own, "_revision")
        # Setting an attribute on a network forgets its plans; on others it may hide the class's.
        defaults = () if is_network(thing) else [n for n in self._names if _is_default(kind, n)]
        for name in sorted({*filter(self._is_read, own), *defaults} - _GRAPH):
            yield self._watch(own, name)
        if isinstance(thing, nn.Module):
            yield from [self._watch(thing._modules, n) for n in thing._modules if self._is_read(n)]
            for table in (thing._parameters, thing._buffers):
                self._tensors(table)

    def _tensors(self, table: Mapping[str, Any]) -> None:
        """A plan looks parameters and buffers up by name, so any others of their kind will do."""
        for name in filter(self._is_read, table):
            tensor = table[name]
            if tensor is None:
                self._watch(table, name)
            else:
                layout = tensor.shape, tensor.dtype, tensor.device
                self.guards.append(Guard(_layout, table, name, layout))


def _parts_of(thing: Any) -> list[Any] | None:
    """Return what a wrapper of a function holds, or None if this is none."""
    if isinstance(thing, MethodType):
        return [thing.__func__, thing.__self__]
    if isinstance(thing, BuiltinFunctionType):
        return [thing.__self__]
    if isinstance(thing, staticmethod | classmethod):
        return [thing.__func__]
    if isinstance(thing, property):
        return [thing.fget]
    if isinstance(thing, cached_property):
        return [thing.func]
    if isinstance(thing, partial):
        return [thing.func, thing.args, thing.keywords]
    if inspect.isdatadescriptor(thing) or isinstance(thing, np.ufunc):
        return []
    return None


def _is_default(kind: type, name: str) -> bool:
    """Return whether instances get this attribute from their class, and it is no method."""
    value = getattr(kind, name, len)
    return name[:2] != "__" and not callable(value) and not inspect.isdatadescriptor(value)


def _slots(kind: type) -> list[str]:
    members = [item for base in kind.__mro__ for item in vars(base).items()]
    return [name for name, it in members if inspect.ismemberdescriptor(it) and name[:2] != "__"]


def _is_plain(kind: type) -> bool:
    """Return whether instances keep all their state in attributes, and none in compiled code."""
    bases = [base for base in kind.__mro__ if base.__name__ not in ("object", "SimpleNamespace")]
    return all(
        base.__flags__ & _HEAP_TYPE and not inspect.isbuiltin(vars(base).get("__new__"))
        for base in bases
    )


def _imports(code: CodeType) -> list[str]:
    return [it.argval for it in dis.get_instructions(code) if it.opname == "IMPORT_NAME"]


@contextmanager
def keeping_nodes(containers: Sequence[Any]) -> Iterator[None]:
    """Afterwards, undo the changes to these lists and dicts that involve nodes.

    A ``contract()`` may store results over the nodes that they came from, and the next recording
    must find those again.
    """
    copies: list[Any] = [(it, it.copy()) for it in containers if isinstance(it, list | dict)]
    try:
        yield
    finally:
        for now, before in copies:
            if isinstance(now, list):
                if not _items(now, None, before) and _has_nodes([now, before]):
                    now[:] = before
                continue
            for key in {*now, *before} - _GRAPH:
                new, old = now.get(key), before.get(key)
                if new is not old and _has_nodes([new, old]):
                    now.update({key: old}) if key in before else now.pop(key)


def _has_nodes(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(_has_nodes, contents(value)))
    return isinstance(value, AbstractNode | Edge)
