"""Users' own networks prune without declaring anything."""

import copy

import pytest
import torch

import tnlib as tn
from tests.contract.cases import HandWired
from tests.helpers import assert_near, count


@pytest.mark.parametrize("with_data", [False, True])
def test_a_chain_of_stacks_prunes_and_loads(with_data):
    model, x = HandWired(), torch.rand(100, 6, 2)
    result = tn.prune(model, x if with_data else None, keep=0.8)
    assert len(result.ranks) == 6
    assert count(result.model) <= 0.8 * count(model)
    fresh = HandWired()
    fresh.load_state_dict(result.model.state_dict())
    assert torch.equal(fresh(x), result.model(x))


class TwoLayers(tn.TensorNetwork):
    """Each has rank 2 on a bond of 5, and there is a nonlinear step between them."""

    def __init__(self):
        super().__init__()
        shapes = [(6, 5), (5, 7), (7, 5), (5, 3)]
        tensors = [torch.randn(rows, 2) @ torch.randn(2, columns) for rows, columns in shapes]
        self.factors = [tn.ParamNode(tensor=it, network=self) for it in tensors]
        for a, b in zip(self.factors, self.factors[1:], strict=False):
            a[1] ^ b[0]

    def set_data_nodes(self):
        super().set_data_nodes([self.factors[0][0]])

    def contract(self):
        (x,), (a, b, c, d) = self.data_nodes.values(), self.factors
        return tn.entrywise(x @ a @ b, "sigmoid") @ c @ d


@pytest.mark.parametrize("with_data", [False, True])
def test_a_bond_that_passes_through_a_function_keeps_its_size(with_data):
    model, x = TwoLayers(), torch.randn(100, 6)
    small = tn.prune(model, x if with_data else None, rank=2).model
    assert [node.size(1) for node in small.factors] == [2, 7, 2, 3]
    assert_near(small(x), model(x), 1e-4)


def test_naming_no_bonds_keeps_them_all():
    class Whole(TwoLayers):
        def prunable_bonds(self):
            return []

    with pytest.raises(ValueError, match="no bonds"):
        tn.prune(Whole(), rank=2)


class Reaching(HandWired):
    """It uses one core's parameter beside its node."""

    def __init__(self, by_name):
        super().__init__(9)
        self.reach = None if by_name else [self.out.tensor]

    def forward(self, x):
        return super().forward(x) + (self.reach[0] if self.reach else self.param_out).sum(0)


class Clamping(Reaching):
    def forward(self, x):
        self.reach[0].data.clamp_(min=0)
        return HandWired.forward(self, x)


class Listing(HandWired):
    def forward(self, x):
        return super().forward(x) + self.training * sum(it.norm() for it in self.parameters())


@pytest.mark.parametrize(
    ("build", "is_packed"),
    [
        (lambda: Clamping(False), True),
        (lambda: Listing(9), False),
        (lambda: HandWired(9), True),
        (lambda: Reaching(True), False),
        (lambda: Reaching(False), False),
    ],
)
def test_fit_packs_a_network_without_anyone_noticing(build, is_packed):
    model, data, seen = build().double(), (torch.rand(60, 9, 2), torch.randint(4, (60,))), set()
    other, before = copy.deepcopy(model), dict(model.named_parameters())
    options = {"epochs": 2, "batch_size": 2, "seed": 0, "validation": 0.1, "progress": False}
    tn.fit(model, data, augment=lambda x: seen.add(model.packed) or x, **options)
    tn.fit(other, data, callbacks=[lambda *_: None], **options)
    assert seen == {is_packed}
    assert [*model.named_parameters()] == [*before.items()]
    for own, expected in zip(model.parameters(), other.parameters(), strict=True):
        assert_near(own, expected, 1e-9)
