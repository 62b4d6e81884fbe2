"""A head with fewer inputs or outputs: whether its parts allow that, and its state dict then.

They allow it if they treat each input or output apart. That is tried on random values, so it holds
for users' own expansions and steps too.
"""

import copy
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from tnlib.graph import Node
from tnlib.models.pruned_inputs import TABLE
from tnlib.rpn import reconciliations, remainders
from tnlib.rpn.head import SIZES, RPNHead
from tnlib.rpn.parts import Processing

_WITH_COLUMNS = (reconciliations.IdentityReconciliation, reconciliations.LowRankReconciliation)
_WITH_ROWS = (*_WITH_COLUMNS, reconciliations.TensorTrainReconciliation)
_REMAINDERS = (remainders.ZeroRemainder, remainders.ConstantRemainder, remainders.LinearRemainder)
_WITH_OUTPUT_ROWS = ("bias", "remainder.linear.weight", "remainder.linear.bias")
_OF_INPUTS, _OF_OUTPUTS = (
    ("preprocess", "remainder.preprocess"),
    ("postprocess", "remainder.activation"),
)


def _narrowed(steps: nn.Module, kept: Tensor, prefix: str = "") -> dict[str, Tensor]:
    """Return the state of steps for some of their columns. Only batch norms have one for each."""
    norms = tuple(f"{i}." for i, step in enumerate(steps.given) if step == "batch_norm")  # type: ignore[arg-type]
    state = steps.state_dict().items()
    return {
        prefix + key: it[kept] if key.startswith(norms) and it.ndim else it for key, it in state
    }


def _commutes(head: RPNHead, size: int, pair: Callable[[Tensor, Tensor], Sequence[Tensor]]) -> bool:
    """Return whether ``pair(x, columns)`` gives two equal results, for random values and columns."""
    generator = torch.Generator().manual_seed(0)
    x = torch.rand(8, size, generator=generator, device="cpu").to(head.dtype).to(head.device)
    kept = torch.randperm(size, generator=generator, device="cpu")[: (size + 1) // 2].to(
        head.device
    )
    try:
        with torch.no_grad():
            first, second = pair(x * 1.8 - 0.9, kept)
    except (RuntimeError, ValueError, IndexError):  # A part that is built for one size.
        return False
    tolerance = 16 * torch.finfo(first.dtype).eps
    return first.shape == second.shape and torch.allclose(first, second, tolerance, tolerance, True)


def _keeps_columns_apart(head: RPNHead, names: Sequence[str], size: int) -> bool:
    def pair(x: Tensor, kept: Tensor) -> list[Tensor]:
        found: list[list[Tensor]] = []
        for steps in (copy.deepcopy(head.get_submodule(name)).eval() for name in names):
            assert isinstance(steps, Processing)
            state, expected = _narrowed(steps, kept), steps(x.clone())[:, kept]
            steps.bind(len(kept))
            steps.to(x).eval().load_state_dict(state)
            found.append([steps(x[:, kept]), expected])
        return [torch.cat(side) for side in zip(*found, strict=True)]

    return type(head.remainder) in _REMAINDERS and _commutes(head, size, pair)


def _is_trained(head: RPNHead, reconciliations: Sequence[type]) -> bool:
    are_parameters = all(node.is_parameter() for node in head.leaf_nodes.values())
    return are_parameters and type(head.reconciliation) in reconciliations


def can_lose_outputs(head: RPNHead) -> bool:
    return _is_trained(head, _WITH_ROWS) and _keeps_columns_apart(head, _OF_OUTPUTS, head.n)


def features_by_input(head: RPNHead) -> Tensor | None:
    """Return the places of each input's features, ``(input, feature)``, if the head can lose inputs."""
    m, size = len(head.kept_inputs), head.weight().n_columns
    is_plain = not (head.expansion.state_dict() or head.remainder.activation.given or size % m)
    if not is_plain or not _is_trained(head, _WITH_COLUMNS):
        return None
    if (
        not _keeps_columns_apart(head, _OF_INPUTS, m)
        or max(map(len, head.expansion.structure(m).blocks)) > 1
    ):
        return None
    expansion, places = copy.deepcopy(head.expansion).eval(), torch.arange(size, device=head.device)
    for table in (places.view(m, -1), places.view(-1, m).T):

        def pair(x: Tensor, kept: Tensor, table: Tensor = table) -> list[Tensor]:
            kept = kept.sort().values
            return [expansion(x[:, kept]), expansion(x)[:, table[kept].flatten().sort().values]]

        if _commutes(head, m, pair):
            return table.cpu()
    return None


def _along(
    head: RPNHead, axis: str, steps: Sequence[str], keys: Sequence[str]
) -> list[Node | Tensor]:
    nodes = [node for node in head.leaf_nodes.values() if axis in node.axes_names]
    found = [it for name, it in head.named_parameters() if name in keys]
    for own in map(head.get_submodule, steps):
        norms = [it for it in own.children() if isinstance(it, nn.BatchNorm1d)]
        found += [it for norm in norms for it in norm.parameters()]
    return [*nodes, *found]


def along_inputs(head: RPNHead) -> list[Node | Tensor]:
    """Return the nodes and parameters that shrink with the inputs."""
    return _along(head, "D", _OF_INPUTS, ["remainder.linear.weight"])


def along_outputs(head: RPNHead) -> list[Node | Tensor]:
    """Return those that shrink with the outputs."""
    return _along(head, "n", _OF_OUTPUTS, _WITH_OUTPUT_ROWS)


def _own_state(head: RPNHead) -> dict[str, Tensor]:
    """Return a head's state dict with a tensor for each node."""
    own = {name for name, _ in head.named_parameters(recurse=False)} - {"bias"} | {"weight_shapes"}
    state = {key: it for key, it in head.state_dict().items() if key not in own}
    return state | {
        f"param_{name}": it.require_tensor().detach() for name, it in head.leaf_nodes.items()
    }


def keep_outputs(head: RPNHead, kept: Tensor) -> None:
    """Remove all other outputs from a head."""
    state, kept = _own_state(head), kept.to(head.device)
    for name, node in head.leaf_nodes.items():
        if "n" in node.axes_names:
            state[f"param_{name}"] = state[f"param_{name}"].index_select(
                node.get_axis_num("n"), kept
            )
    for key in state.keys() & _WITH_OUTPUT_ROWS:
        state[key] = state[key][kept]
    for name in _OF_OUTPUTS:
        state |= _narrowed(head.get_submodule(name), kept, f"{name}.")
    head.load_state_dict({**state, SIZES: torch.tensor([head.m, len(kept)], device="cpu")})


def keep_inputs(head: RPNHead, kept: Tensor, changes: dict[str, Tensor], is_narrower: bool) -> None:
    """Remove all other inputs from a head, which gets these new tensors.

    Its input has only those columns if it ``is_narrower``, and otherwise it picks them out.
    """
    state, kept = _own_state(head) | changes, kept.to(head.device)
    for name in _OF_INPUTS:
        state |= _narrowed(head.get_submodule(name), kept, f"{name}.")
    if not is_narrower:
        state[TABLE] = torch.tensor(head.kept_inputs, device=head.device)[kept]
    sizes = [len(kept) if is_narrower else head.m, head.n]
    head.load_state_dict({**state, SIZES: torch.tensor(sizes, device="cpu")})
