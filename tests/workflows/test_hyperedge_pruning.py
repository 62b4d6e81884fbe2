"""The shared rank of a CP layer prunes, whether its axes dangle or meet in a copy node."""

from functools import cache, partial

import pytest
import torch
from torch import nn

import tnlib as tn
from tests.helpers import assert_near, assert_unchanged, count, snapshot

fit = partial(tn.fit, progress=False)
spellings = pytest.mark.parametrize("spelling", ["dangling", "copy"])


class CP(tn.TensorNetwork):
    def __init__(self, rank, spelling, dtype=None):
        super().__init__()
        options = {"axes_names": ("mode", "rank"), "network": self, "std": 0.3, "dtype": dtype}
        self.factors = [tn.randn((size, rank), True, **options) for size in (6, 6, 4)]
        self.hub = tn.copy((rank,) * 3, network=self, dtype=dtype) if spelling == "copy" else None
        for factor, edge in zip(self.factors, self.hub.edges if self.hub else (), strict=False):
            factor["rank"] ^ edge

    def set_data_nodes(self):
        super().set_data_nodes([factor["mode"] for factor in self.factors[:2]])

    def contract(self):
        (a, b, c), (x, y) = self.factors, self.data_nodes.values()
        if self.hub:
            return (x @ a) @ self.hub @ (y @ b) @ c
        return tn.einsum("ir,jr,kr,bi,bj->bk", a, b, c, x, y)


@cache
def planted(spelling):
    """Return a layer of rank 12 that has learnt one of rank 3, its data, and fresh data."""
    torch.manual_seed(0)
    x, target, model = torch.randn(1500, 2, 6), CP(3, "dangling"), CP(12, spelling)
    y = target(x).detach()
    y /= y.std()
    fit(model, (x[:1000], y[:1000]), epochs=12, lr=0.05, batch_size=100, validation=0.1)
    return model, (x[:1000], y[:1000]), (x[1000:], y[1000:])


@spellings
@pytest.mark.parametrize(
    ("with_data", "target"),
    [(False, {"rank": 3}), (True, {"keep": 0.25}), (True, {"max_params": 50})],
)
def test_a_planted_rank_is_found_again(spelling, with_data, target):
    model, train, (x, y) = planted(spelling)
    before, result = snapshot(model), tn.prune(model, train if with_data else None, **target)
    assert_unchanged(model, before)
    assert (result.ranks_before, result.ranks, count(result.model)) == ([12], [3], 48)
    assert_near(result.model(x), y, 0.05)
    assert_near(result.model(x), model(x), 1.5 * result.error)


@spellings
def test_rounds_reach_the_planted_rank_and_their_result_loads(spelling, tmp_path):
    model, train, (x, y) = planted(spelling)
    small = tn.prune_and_retrain(model, train, keep=0.25, step=0.5, epochs=1, progress=False).model
    assert_near(small(x), y, 0.05)
    tn.save(small, tmp_path / "small")
    fresh = CP(12, spelling)
    fresh.load_state_dict(small.state_dict())
    for loaded in (fresh, tn.load(tmp_path / "small", into=CP(12, spelling))):
        assert torch.equal(loaded(x), small(x))
    wrong = {**small.state_dict(), next(iter(small.state_dict())): torch.ones(6, 4)}
    with pytest.raises(RuntimeError, match="needs size"):
        CP(12, spelling).load_state_dict(wrong)


@spellings
@pytest.mark.parametrize("with_data", [False, True])
def test_components_that_repeat_merge_exactly_even_if_complex_and_packed(spelling, with_data):
    model, x = CP(6, spelling, torch.complex128), torch.randn(200, 2, 6, dtype=torch.float64)
    for factor in model.factors:
        factor.tensor = factor.tensor[:, :2].repeat(1, 3) * torch.randn(6, dtype=factor.dtype)
    model.pack()
    assert_near(tn.prune(model, x if with_data else None, rank=2).model(x), model(x), 1e-4)


@spellings
@pytest.mark.parametrize("with_data", [False, True])
def test_hyperedges_and_bonds_compete(spelling, with_data):
    layer, (x, _), _ = planted(spelling)
    model = nn.Sequential(layer, tn.models.MPOLinear(4, 64, rank=4, n_cores=2))
    result = tn.prune(model, x if with_data else None, max_params=count(model) - 9 * 16)
    assert result.ranks[:2] == [3, 4]


class Tucked(CP):
    """A factor is the product of two nodes, so one node has a bond and a hyperedge."""

    def __init__(self, spelling):
        super().__init__(8, spelling, torch.float64)
        self.basis = tn.randn((4, 5), True, network=self, dtype=torch.float64)
        self.basis[0] ^ self.factors[2]["mode"]

    def prunable_bonds(self):
        return self.bonds()

    def contract(self):
        return super().contract() @ self.basis


@spellings
@pytest.mark.parametrize("with_data", [False, True])
def test_a_bond_and_a_hyperedge_on_one_node_shrink_together(spelling, with_data):
    model, x = Tucked(spelling), torch.randn(200, 2, 6, dtype=torch.float64)
    for factor in model.factors:
        factor.tensor = factor.tensor[:, :2].repeat(1, 4)
    result = tn.prune(model, x if with_data else None, rank=2)
    assert result.ranks == [2, 2]
    assert_near(result.model(x), model(x), 1e-4)


@pytest.mark.parametrize(
    ("contract", "is_prunable"),
    [
        (lambda a, b, c, x, y: tn.einsum("br,kr->bk", (x @ a) * (y @ b) / 2, c), True),
        (
            lambda a, b, c, x, y: tn.einsum("br,br,kr->bk", x @ a, y @ b, tn.entrywise(c, "exp")),
            False,
        ),
        (lambda a, b, c, x, y: tn.einsum("br,br,kr->bkr", x @ a, y @ b, c), False),
        (lambda a, b, c, x, y: tn.einsum("br,br,br,kr->bk", x @ a, x @ a, y @ b, c), False),
    ],
    ids=["product", "function", "kept", "twice"],
)
def test_only_a_sum_of_plain_products_is_pruned(contract, is_prunable):
    class Other(CP):
        def contract(self):
            return contract(*self.factors, *self.data_nodes.values())

    model = Other(5, "dangling")
    if is_prunable:
        assert tn.prune(model, rank=2).ranks == [2]
    else:
        with pytest.raises(ValueError, match="no bonds to prune"):
            tn.prune(model, rank=2)
    assert not model.data_nodes


def test_a_copy_node_that_an_einsum_leaves_out_still_follows():
    class Wired(CP):
        def contract(self):
            return tn.einsum("ir,jr,kr,bi,bj->bk", *self.factors, *self.data_nodes.values())

    assert tn.prune(Wired(5, "copy"), rank=2).model.hub.shape == (2, 2, 2)


def test_a_network_that_is_not_traced_names_its_hyperedges():
    class Eager(CP):
        def forward(self, x):
            return torch.einsum("ir,jr,kr,bi,bj->bk", *self.parameters(), *x.unbind(1))

        def contract(self, required):
            raise NotImplementedError

        def hyperedges(self):
            return [[factor.get_axis("rank") for factor in self.factors]]

    x, fresh = torch.randn(50, 2, 6), Eager(5, "dangling")
    small = tn.prune(Eager(5, "dangling"), x, rank=2).model
    fresh.load_state_dict(small.state_dict())
    assert count(fresh) == 32
