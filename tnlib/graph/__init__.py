"""Nodes, edges and networks, and the operations on them."""

from tnlib.graph.axes import AbstractNode, Axis
from tnlib.graph.contraction import (
    contract,
    contract_between,
    contract_edges,
    einsum,
    get_shared_edges,
    tprod,
)
from tnlib.graph.edge import Edge, connect, disconnect
from tnlib.graph.factorized import Block, Factorized
from tnlib.graph.in_place import (
    contract_,
    contract_between_,
    permute_,
    qr_,
    rq_,
    split_,
    svd_,
    svdr_,
)
from tnlib.graph.initializers import copy, empty, ones, rand, randn, zeros
from tnlib.graph.network import TensorNetwork
from tnlib.graph.node import Node, ParamNode, StackNode
from tnlib.graph.operations import (
    add,
    conj,
    div,
    entrywise,
    log_abs,
    mul,
    narrow,
    permute,
    renormalize,
    sub,
)
from tnlib.graph.splits import qr, rq, split, svd, svdr
from tnlib.graph.stacking import stack, stacked_einsum, unbind

__all__ = ["AbstractNode", "Axis", "Edge", "Node", "ParamNode", "StackNode", "TensorNetwork"]
__all__ += ["copy", "empty", "ones", "rand", "randn", "zeros"]
__all__ += ["connect", "disconnect", "get_shared_edges"]
__all__ += ["contract", "contract_between", "contract_edges", "einsum", "tprod"]
__all__ += ["add", "div", "mul", "sub"]
__all__ += ["conj", "entrywise", "log_abs", "narrow", "permute", "renormalize"]
__all__ += ["qr", "rq", "split", "svd", "svdr"]
__all__ += ["contract_", "contract_between_", "permute_", "qr_", "rq_", "split_", "svd_", "svdr_"]
__all__ += ["stack", "stacked_einsum", "unbind"]
__all__ += ["Block", "Factorized"]
