"""Models that can do without some of their inputs, and without some directions of the others.

Such a model still takes all inputs. A dropped one is never read, and its site is gone. One that has
lost directions passes through an *input map*, a node between the data and the core.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tnlib.embeddings import Embedding, FittedEmbedding
from tnlib.errors import PrunedInputsError, ShapeError
from tnlib.graph import Axis, Edge, Node, ParamNode
from tnlib.graph.inputs import as_tensors
from tnlib.graph.wiring import join_chain
from tnlib.models.embedded import EmbeddedNetwork
from tnlib.models.raw_inputs import EmbeddingLike

TABLE = "input_table"
_OWN_CODE = ("contract", "embed", "add_data", "set_data_nodes", "prunable_bonds")


def map_name(position: int) -> str:
    return f"input_map_({position})"


class PrunableInputs(EmbeddedNetwork):
    """The base of chains and trees. A subclass writes ``input_dims`` and ``_wire``.

    Attributes:
        input_table: None, unless inputs were pruned. Then its first row holds the positions of those
            that are read, and its second how many directions each has.
    """

    input_table: Tensor | None
    _input_ranks: Mapping[int, int] | None = None  # The table, by position.

    def __init__(self, name: str, n_batches: int, embedding: EmbeddingLike | None) -> None:
        super().__init__(name, n_batches, embedding)
        self.register_buffer(TABLE, None)

    @property
    def input_dims(self) -> list[int]:
        """The size of each input's vector, as the model takes it."""
        raise NotImplementedError

    def _wire(self, ranks: Mapping[int, int]) -> None:
        """Add the nodes that inputs of these positions and sizes need, empty and with bonds of 1."""
        raise NotImplementedError

    @property
    def input_ranks(self) -> list[int]:
        """How many directions of each input's vector are used. A dropped input has 0."""
        if self._input_ranks is None:
            return self.input_dims
        return [self._input_ranks.get(position, 0) for position in range(self.n_inputs)]

    @property
    def kept_inputs(self) -> list[int]:
        """The positions of the inputs that the model reads."""
        return list(self._input_ranks or range(self.n_inputs))

    @property
    def input_maps(self) -> dict[int, Node]:
        """For each input that has lost directions, the ``(dim, rank)`` node that projects it."""
        nodes, positions = self._nodes, self._input_ranks or ()
        return {it: nodes[map_name(it)] for it in positions if map_name(it) in nodes}

    def prunable_inputs(self) -> list[Axis]:
        """Return the axis at which each kept input meets its core, or none if all must stay."""
        owners = [getattr(type(self), name).__module__ for name in _OWN_CODE]
        is_built_in = all(owner.startswith("tnlib.") for owner in owners)
        if not is_built_in or self._is_uniform or self._like().is_complex():
            return []
        others = {*self._data_nodes.values(), *self.input_maps.values()}
        return [
            it for edge in self._input_edges() for it in edge.axes if it and it.node not in others
        ]

    def require_all_inputs(self, what: str) -> None:
        """Raise ``PrunedInputsError`` if inputs were pruned, so that ``what`` cannot be had."""
        if self._input_ranks is not None:
            raise PrunedInputsError(
                f"{what} needs a whole core for every input, but this {type(self).__name__}'s inputs "
                f"were pruned: it reads {len(self._input_ranks)} of {self.n_inputs}, and projects "
                f"{len(self.input_maps)}. Prune with bonds_only=True to keep them whole"
            )

    @contextmanager
    def _reading(self, ranks: Mapping[int, int]) -> Iterator[None]:
        """Take blank nodes for other inputs, which the block fills. If it raises, nothing changes."""
        dims, like, packed, leaves = self.input_dims, self._like(), self.packed, self.leaf_nodes
        frozen = {name for name, it in leaves.items() if not it.parameter_slice()[0].requires_grad}
        with self.rewiring(), torch.inference_mode(False):
            is_whole, table = list(ranks.values()) == dims, [[*ranks], [*ranks.values()]]
            self._input_ranks, self._start = None if is_whole else dict(ranks), None
            self.input_table = None if is_whole else torch.tensor(table, device=like.device)
            self._wire(ranks)
            for (position, rank), edge in zip(ranks.items(), self._input_edges(), strict=True):
                if rank < dims[position]:
                    shape, name = (dims[position], rank), map_name(position)
                    frozen |= {name} if edge.node1.name in frozen else set()
                    matrix = ParamNode(shape, ("input", "direction"), name, self)
                    join_chain([matrix, edge.node1], right=1, left=edge.axis1.num)
            self.init_tensors({it: like.new_zeros(it.shape) for it in self._nodes.values()}, packed)
            for name in frozen & self._nodes.keys():
                self[name].parameter_slice()[0].requires_grad_(False)
            yield

    def _data_edges(self) -> list[Edge]:
        maps, pairs = self.input_maps, zip(self.kept_inputs, self._input_edges(), strict=True)
        return [maps[position]["input"] if position in maps else edge for position, edge in pairs]

    def _inputs(self) -> list[Node]:
        maps, pairs = self.input_maps, zip(self.kept_inputs, super()._inputs(), strict=True)
        return [data @ maps[position] if position in maps else data for position, data in pairs]

    def _embedded(self, data: Any) -> Any:
        if (table := self.input_table) is None or data is None:
            return super()._embedded(data)
        # Any other might look at several inputs at once, or at their positions.
        if isinstance(self.embedding, Embedding) and not isinstance(
            self.embedding, FittedEmbedding
        ):
            values = self._flattened(data)
            return self.through_embedding(
                values.gather(-1, table[0].expand(*values.shape[:-1], -1))
            )
        data = super()._embedded(data)
        if not isinstance(data, Tensor):
            if len(tensors := as_tensors(data)) != self.n_inputs:
                raise ShapeError(f"expected a list of {self.n_inputs} tensors, got {len(tensors)}")
            return [tensors[position] for position in self._input_ranks or ()]
        if data.ndim != self.n_batches + 2 or data.shape[-2] != self.n_inputs:
            wanted = ["batch"] * self.n_batches + [str(self.n_inputs), str(self.input_dims[0])]
            found = tuple(data.shape)
            raise ShapeError(f"expected input of shape ({', '.join(wanted)}), got {found}")
        return data.index_select(-2, table[0])

    def _of_read_inputs(self, rows: Tensor) -> Tensor:
        return rows if self.input_table is None else rows[self.input_table[0]]

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        metadata, *_, errors = rest
        n_errors, load = len(errors), super()._load_from_state_dict
        try:
            ranks = self._ranks_in(state, prefix, "version" in metadata)
            if ranks is None or ranks == (self._input_ranks or dict(enumerate(self.input_dims))):
                return load(state, prefix, *rest)
            with self._reading(ranks):
                if not self._has_all_tensors(state, prefix):
                    raise ValueError(
                        "the state has other inputs than the model, and lacks some cores"
                    )
                load(state, prefix, *rest)
                if len(errors) > n_errors:
                    raise ValueError(errors.pop())
        except ValueError as error:
            errors.append(str(error))

    def _ranks_in(
        self, state: dict[str, Tensor], prefix: str, is_whole: bool
    ) -> dict[int, int] | None:
        """Return the ranks of the inputs in a state dict, or None if it does not tell them."""
        dims, table = self.input_dims, state.get(prefix + TABLE)
        if table is None:
            was_pruned = self._input_ranks and self._tells_its_nodes(state, prefix, is_whole)
            return dict(enumerate(dims)) if was_pruned else None
        state[prefix + TABLE] = table = table.round().long()
        pairs = table.T.tolist() if table.ndim == 2 and len(table) == 2 else []
        ranks = {it: rank for it, rank in pairs if 0 <= it < len(dims) and 0 < rank <= dims[it]}
        if not pairs or sorted(ranks) != [position for position, _ in pairs]:
            raise ValueError(f"{prefix}{TABLE} does not fit a model with {len(dims)} inputs")
        if not self.prunable_inputs() and self._input_ranks is None:
            raise ValueError(
                f"the state's inputs were pruned, and a {type(self).__name__}'s cannot be"
            )
        return ranks

    def extra_repr(self) -> str:
        kept = "" if self._input_ranks is None else f"kept_inputs={len(self._input_ranks)}, "
        return kept + super().extra_repr()
