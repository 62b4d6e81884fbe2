"""Shortcuts that make filled nodes. Further keywords go to ``Node``."""

from collections.abc import Sequence
from typing import Any

from tnlib.graph.node import Node, ParamNode


def _make(method: str | None, shape: Sequence[int], param_node: bool, **options: Any) -> Node:
    return (ParamNode if param_node else Node)(shape, init_method=method, **options)


def empty(shape: Sequence[int], param_node: bool = False, **options: Any) -> Node:
    """Return a node that has no tensor yet."""
    return _make(None, shape, param_node, **options)


def zeros(shape: Sequence[int], param_node: bool = False, **options: Any) -> Node:
    """Return a node full of zeros."""
    return _make("zeros", shape, param_node, **options)


def ones(shape: Sequence[int], param_node: bool = False, **options: Any) -> Node:
    """Return a node full of ones."""
    return _make("ones", shape, param_node, **options)


def copy(shape: Sequence[int], param_node: bool = False, **options: Any) -> Node:
    """Return a node that is one where all its indices are equal. A vector is ``(1, 0, ...)``.

    With two or more equal sizes, and unless it is a parameter, it holds only its diagonal until its
    tensor is set or written to. Contractions treat it as one index that its neighbours share.
    """
    return _make("copy", shape, param_node, **options)


def rand(shape: Sequence[int], param_node: bool = False, **options: Any) -> Node:
    """Return a node of uniform values between ``low=0`` and ``high=1``."""
    return _make("rand", shape, param_node, **options)


def randn(shape: Sequence[int], param_node: bool = False, **options: Any) -> Node:
    """Return a node of normal values with ``mean=0`` and ``std=1``."""
    return _make("randn", shape, param_node, **options)
