"""Finds the Python state that ``contract()`` can read, so that a plan is replayed only while it holds.

The search starts at a method, and follows the names that its code mentions: to attributes, globals
and closures, through lists and dicts, and into the code of each function that it meets. It finds
more than one call reads, which at worst makes a call record again. It does not enter libraries:
meeting one that can read files, the environment or the clock makes every call record again.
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
from functools import cached_property, lru_cache, partial, reduce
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
_PURE_LIBRARIES = {  # They read nothing but their arguments, except by the names below.
    *("tnlib", "torch", "numpy", "abc", "argparse", "bisect", "builtins", "cmath", "collections"),
    *("contextlib", "copy", "dataclasses", "enum", "fractions", "functools", "heapq", "itertools"),
    *("logging", "math", "numbers", "operator", "re", "statistics", "string", "types", "typing"),
    *("json", "warnings"),
}
_IMPURE_NAMES = {
    *("open", "globals", "__import__", "load", "loadtxt", "genfromtxt", "fromfile", "fromregex"),
    *("memmap", "open_memmap", "numpy.random", "initial_seed", "get_default_dtype"),
    *("is_grad_enabled", "is_autocast_enabled", "is_inference_mode_enabled"),
}
_LIBRARIES = {*_PURE_LIBRARIES, *sys.stdlib_module_names} - {"__main__", "test"}
_ANY_ATTRIBUTE = {"getattr", "hasattr", "vars", "__dict__", "attrgetter", "asdict", "astuple"}
_IMPLICIT = {"__call__", "__getattr__", "__getitem__", "__iter__", "__len__", "__bool__", "forward"}
_GRAPH = {"_nodes", "_data_nodes", "_repeats", "_storage", "_recordings", "_revision"}
_PARTS: dict[type, tuple[str, ...]] = {  # Wrappers, and the attributes that they wrap.
    **{MethodType: ("__func__", "__self__"), BuiltinFunctionType: ("__self__",), np.ufunc: ()},
    **{staticmethod: ("__func__",), classmethod: ("__func__",), cached_property: ("func",)},
    **{property: ("fget",), partial: ("func", "args", "keywords")},
    **{Edge: ("node1",), Axis: ("node",)},
}
_ABSENT = object()
_MOST_OBJECTS = 10**6
_HEAP_TYPE = 1 << 9  # Py_TPFLAGS_HEAPTYPE


class Guard(NamedTuple):
    """One fact that a plan relies on: ``test(owner, key, value)`` is true while it holds."""

    test: Callable[..., bool]
    owner: object
    key: object
    value: object


def hold(guards: Sequence[Guard]) -> bool:
    """Return whether everything is as it was found."""
    for test, owner, key, value in guards:  # noqa: SIM110 (all() takes twice as long)
        if not test(owner, key, value):
            return False
    return True


def _same(a: object, b: object) -> bool:
    return type(a) is type(b) and a == b if type(b) in (int, float, str) else a is b


def _entry(owner: Mapping[str, object], key: str, value: object) -> bool:
    return (now := owner.get(key, _ABSENT)) is value or _same(now, value)


def _attribute(owner: object, key: str, value: object) -> bool:
    return _same(getattr(owner, key), value)


def _length(owner: Mapping[str, object], _: None, value: int) -> bool:
    return len(owner) == value


def _nodes(owner: list[object], ids: tuple[int, ...], value: list[object]) -> bool:
    if torch.compiler.is_compiling():  # Its own checks on ids are much cheaper than on objects.
        return tuple([id(node) for node in owner]) == ids
    return owner == value  # Nodes are equal only to themselves, and this is the fastest test.


def _items(owner: Iterable[object], _: None, value: list[object]) -> bool:
    items = contents(owner)
    return len(items) == len(value) and (
        all(map(operator.is_, items, value)) or all(map(_same, items, value))
    )


def _layout(owner: Mapping[str, object], key: str, value: object) -> bool:
    found = owner.get(key)
    return isinstance(found, Tensor) and (found.shape, found.dtype, found.device) == value


def tied(network: object, *paths: Sequence[str]) -> bool:
    """Test that two paths of attributes lead to one tensor."""
    a, b = [reduce(lambda it, name: getattr(it, name, None), path, network) for path in paths]
    return a is b


def contents(container: Iterable[object]) -> list[object]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


class Search:
    """What a method of a network can read.

    Attributes:
        guards: Facts that cover all of it, if it is complete.
        is_complete: False if some of it cannot be watched, such as an array or a random generator.
        containers: The lists and dicts on the way, with the objects' own dicts of attributes.
    """

    def __init__(self, network: nn.Module, method: str, arguments: Sequence[object]) -> None:
        self._network, self._names = network, {method}
        self._has_user_code = self._reads_any = False
        known = None
        while known != (known := (len(self._names), self._has_user_code, self._reads_any)):
            self.guards: list[Guard] = []
            self.containers: list[object] = []
            self.is_complete, self._seen = True, dict[int, object]()
            # A guard keeps its object alive, and built-in code reads only a network's graph.
            found = [
                network,
                *[it for it in arguments if self._has_user_code or not is_network(it)],
            ]
            while found and len(self._seen) < _MOST_OBJECTS:
                if self._is_new(thing := found.pop()):
                    found += self._visit(thing)
            self.is_complete &= not found
        if not self._has_user_code:  # Built-in models hand out nothing else that they read.
            self.guards = [guard for guard in self.guards if guard.test is _nodes]
            self.is_complete = True

    def _is_new(self, thing: object) -> bool:
        is_new, self._seen[id(thing)] = id(thing) not in self._seen, thing
        return is_new

    def _is_read(self, name: str) -> bool:
        return name in self._names or (self._reads_any and not name.startswith("__"))

    def _watch(self, owner: Mapping[str, object], name: str) -> object:
        self.guards.append(Guard(_entry, owner, name, owner.get(name, _ABSENT)))
        return owner.get(name)

    def _watch_attribute(self, owner: object, name: str) -> object:
        self.guards.append(Guard(_attribute, owner, name, value := getattr(owner, name)))
        return value

    def _visit(self, thing: object) -> Iterable[object]:
        """Watch one object, and return those that it leads to."""
        if is_node(thing):
            own = [name for name in vars(thing) if name[0] != "_" and self._is_read(name)]
            return [thing.network, *[self._watch(vars(thing), name) for name in own]]
        if isinstance(thing, (*CONSTANTS, Tensor, logging.Logger)):
            return ()
        if isinstance(thing, FunctionType | BuiltinFunctionType | ModuleType):
            self.is_complete &= _is_pure(thing)
        if isinstance(thing, FunctionType):
            return self._function(thing)
        if isinstance(thing, ModuleType):
            return self._module(thing)
        if isinstance(thing, type):  # It may be called, unless it is the network's own.
            is_called = thing not in type(self._network).__mro__
            return self._class(thing, set() if is_called else {"forward", "__init__"})
        for kind, names in _PARTS.items():
            if isinstance(thing, kind):
                return [getattr(thing, name) for name in names]
        if isinstance(thing, tuple | frozenset | list | dict | set | deque):
            return [*self._container(thing), *self._instance(thing)]
        if inspect.isdatadescriptor(thing):
            return ()
        self.is_complete &= not any(map(_is_compiled, type(thing).__mro__))
        return self._instance(thing)

    def _container(self, container: Iterable[object]) -> list[object]:
        items = contents(container)
        if not isinstance(container, tuple | frozenset):
            are_nodes = type(container) is list and all(map(is_node, items))
            test, key = (_nodes, tuple(map(id, items))) if are_nodes else (_items, None)
            self.guards.append(Guard(test, container, key, items))
            self.containers.append(container)
        ends = int if self._has_user_code else (int, AbstractNode)  # Chains list thousands.
        return [item for item in items if not isinstance(item, ends)]

    def _function(self, function: FunctionType) -> Iterator[object]:
        if (function.__module__ or "").startswith("tnlib.graph"):
            return
        code = function.__code__
        self._names |= (names := _mentions(code))
        yield vars(function).get("__wrapped__")
        if _package(function) in _LIBRARIES:
            return
        imported = [sys.modules.get(name) for name in _imports(code)]
        self._has_user_code = True
        self._reads_any |= not names.isdisjoint(_ANY_ATTRIBUTE)
        self.is_complete &= names.isdisjoint(_IMPURE_NAMES) and None not in imported
        yield from [*imported, function.__defaults__, *(function.__kwdefaults__ or {}).values()]
        for owner in (function.__globals__, vars(function)):
            yield from [self._watch(owner, name) for name in sorted(names & owner.keys())]
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__" and cell != type(cell)():  # That is an empty cell.
                yield self._watch_attribute(cell, "cell_contents")

    def _module(self, module: ModuleType) -> list[object]:
        names = sorted(name for name in self._names & vars(module).keys() if name[:2] != "__")
        if (package := _package(module)) not in _LIBRARIES:
            return [self._watch(vars(module), name) for name in names]
        members = map(vars(module).get, names)
        return [it for it in members if isinstance(it, ModuleType) and _package(it) == package]

    def _class(self, kind: type, unused: set[str]) -> Iterator[object]:
        """Follow the members that are mentioned, and the implicit ones that are not ``unused``."""
        for base in kind.__mro__:
            self.is_complete &= _is_pure(base)
            if _package(base) not in _LIBRARIES:
                for name, value in vars(base).items():
                    is_code = isinstance(value, FunctionType | property)
                    is_implicit = name in _IMPLICIT or (is_code and name[:2] == "__")
                    is_data = self._reads_any and not is_code and name[0] != "_"
                    if name in self._names or is_data or (is_implicit and name not in unused):
                        yield self._watch(vars(base), name)
            elif not base.__module__.startswith(("tnlib.graph", "builtins")):
                is_ours = base is nn.Module or _package(base) == "tnlib"
                names = self._names if is_ours else self._names | _IMPLICIT
                members = [vars(base)[name] for name in names & vars(base).keys() - {"__init__"}]
                yield from [it for it in members if isinstance(it, FunctionType | property)]

    def _instance(self, thing: object) -> Iterator[object]:
        kind, own = type(thing), getattr(thing, "__dict__", None)
        if self._is_new(kind.__mro__):
            unused = {"__init__", "__post_init__", "__repr__"}
            yield from self._class(kind, {*unused, "forward"} if is_network(thing) else unused)
        for name in _slots(kind):
            if self._is_read(name) and hasattr(thing, name):
                yield self._watch_attribute(thing, name)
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
            # A plan looks parameters and buffers up by name, so any others of their kind will do.
            for table in (thing._parameters, thing._buffers):
                for name in filter(self._is_read, table):
                    if (it := table[name]) is None:
                        self._watch(table, name)
                    else:
                        self.guards.append(
                            Guard(_layout, table, name, (it.shape, it.dtype, it.device))
                        )


def _package(thing: object) -> str:
    name = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__
    return (name or "builtins").partition(".")[0]


def _is_pure(code: FunctionType | BuiltinFunctionType | ModuleType | type) -> bool:
    """Return whether some code reads nothing that the search cannot find."""
    if (package := _package(code)) in _LIBRARIES:
        return package.lstrip("_") in _PURE_LIBRARIES and code.__name__ not in _IMPURE_NAMES
    return not (_is_compiled(code) if isinstance(code, type) else inspect.isbuiltin(code))


def _is_compiled(kind: type) -> bool:
    """Return whether a class may keep state outside the attributes of its instances."""
    is_python = kind.__flags__ & _HEAP_TYPE and not inspect.isbuiltin(vars(kind).get("__new__"))
    return not is_python and kind.__name__ not in ("object", "SimpleNamespace")


def _is_default(kind: type, name: str) -> bool:
    """Return whether instances get this attribute from their class, and it is no method."""
    value = getattr(kind, name, len)
    return name[:2] != "__" and not callable(value) and not inspect.isdatadescriptor(value)


def _slots(kind: type) -> list[str]:
    members = [item for base in kind.__mro__ for item in vars(base).items()]
    return [name for name, it in members if inspect.ismemberdescriptor(it) and name[:2] != "__"]


@lru_cache(maxsize=4096)
def _mentions(code: CodeType) -> frozenset[str]:
    inner = [_mentions(it) for it in code.co_consts if isinstance(it, CodeType)]
    return frozenset(code.co_names).union(*inner)


def _imports(code: CodeType) -> set[str]:
    inner = [_imports(it) for it in code.co_consts if isinstance(it, CodeType)]
    return {it.argval for it in dis.get_instructions(code) if it.opname == "IMPORT_NAME"}.union(
        *inner
    )


@contextmanager
def keeping_nodes(containers: Sequence[object]) -> Iterator[None]:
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


def _has_nodes(value: object) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(_has_nodes, contents(value)))
    return isinstance(value, AbstractNode | Edge)
