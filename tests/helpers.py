"""Obvious references, and small tools that many tests share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import opt_einsum
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

ROOT = Path(__file__).parents[1]


def assert_near(actual, expected, tolerance=1e-9):
    """Compare in the norm, since entries of long products differ hugely in size."""
    assert actual.shape == expected.shape
    wide = torch.complex128
    actual, expected = actual.detach().cpu().to(wide), expected.detach().cpu().to(wide)
    assert (actual - expected).norm() <= tolerance * expected.norm() + 1e-300


def snapshot(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def assert_unchanged(model, before):
    after = model.state_dict()
    assert after.keys() == before.keys()
    assert all(torch.equal(after[name], before[name]) for name in before)


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


def einsum_of(network, data=(), outputs=None):
    """Contract a network's leaves, and a tensor for each data node, in one dense einsum."""
    labels, operands = {"batch": 0}, []
    given = dict(zip(network.data_nodes.values(), data, strict=False))
    for node in [*network.leaf_nodes.values(), *given]:
        keys = ["batch" if edge.is_batch() else edge for edge in node.edges]
        operands += [
            given.get(node, node.tensor),
            [labels.setdefault(k, len(labels)) for k in keys],
        ]
    edges = network.edges if outputs is None else outputs
    return opt_einsum.contract(*operands, [0] * bool(given) + [labels[edge] for edge in edges])


def dense_state(model):
    """Return an MPS as one tensor with an axis for each site."""
    first, *others = model.closed_cores()
    for core in others:
        first = torch.tensordot(first, core, 1)
    return first.diagonal(dim1=0, dim2=-1).sum(-1)


def run_python(code, *arguments, check=True, **environment):
    """Run code in a new process, and return the result."""
    variables = {**os.environ, "PYTHONPATH": str(ROOT), **environment}
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=240)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


class Counting(TorchDispatchMode):
    """Notes the bytes that each operation writes. Views write none, and launch nothing."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        written = [it.nbytes for it in tree_leaves(result) if isinstance(it, torch.Tensor)]
        if written and not function.is_view and function != torch.ops.aten._unsafe_view.default:
            self.sizes.append(sum(written))
        return result
