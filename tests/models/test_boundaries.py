"""Open ends with bonds of size 1, and the bond that closes a ring."""

import pytest
import torch

import tnlib as tn
from tests.helpers import assert_near, dense_state, einsum_of
from tnlib.models import MPO, MPS, UMPO, UMPS, BornMachine, MPSData, Tree

F64 = {"dtype": torch.float64}


@pytest.mark.parametrize("n", [1, 4])
def test_outer_bonds_of_one_are_open(n):
    state, operator = MPS(n, 2, 3, init_method="randn", **F64), MPO(n, 2, 2, 3, **F64)
    cores, other = state.closed_cores(), MPS(n, 2, 2, **F64)
    other.initialize(tensors=cores)
    for model in (MPS(tensors=cores), BornMachine(tensors=cores), other):
        assert (model.boundary, model.bond_dim) == ("obc", state.bond_dim)
        assert_near(dense_state(model), dense_state(state))
    copied, batch = MPO(tensors=operator.closed_cores()), [core[None] for core in cores]
    given, filled = MPSData(tensors=batch), MPSData(n, 2, 3)
    filled.add_data(batch)
    assert copied.boundary == given.boundary == "obc"
    for states in (given, filled):
        assert_near(copied(mps=states)[0], operator(mps=state))


def test_a_ring_with_a_closing_bond_of_one_stays_a_ring(tmp_path):
    ring = MPS(4, 2, 3, "pbc", init_method="randn")
    ring.canonicalize(rank=1)
    ring.initialize(tensors=ring.tensors)
    assert ring.entropy(1).item() == pytest.approx(0, abs=1e-6)
    uniform = [UMPS(4, tensor=torch.rand(1, 2, 1)), UMPO(2, tensor=torch.rand(1, 2, 1, 2))]
    for model in (ring, MPS(tensors=ring.tensors, boundary="pbc"), *uniform):
        tn.save(model, tmp_path / "ring")
        loaded = tn.load(tmp_path / "ring")
        assert (loaded.boundary, loaded.bond_dim) == ("pbc", [1] * model.n_features)


def test_a_shared_core_takes_one_tensor():
    with pytest.raises(ValueError, match="share a core"):
        UMPS(3, 2, 2).initialize(tensors=list(torch.rand(3, 2, 2, 2)))


@pytest.mark.parametrize("n", [1, 2, 5])
@pytest.mark.parametrize("options", [{"rank": 2}, {"cutoff": 1e-8, "oc": 0, "orthogonalize": True}])
@pytest.mark.parametrize("shape", [(2, 3, 2), (2, 2, 2, 2)])
def test_a_ring_loses_the_unused_directions_of_its_closing_bond(n, options, shape):
    cores, embed = list(torch.randn(n, *shape, **F64)), torch.randn(2, 5, **F64)
    cores[-1] = torch.tensordot(cores[-1], embed, ([2], [0])).movedim(-1, 2)
    cores[0] = torch.tensordot(embed.pinverse(), cores[0], 1)
    ring = (MPS if len(shape) == 3 else MPO)(tensors=cores)
    before, report = einsum_of(ring), ring.canonicalize(**options)
    assert report.bond_dim_before[-1] == 5
    assert max(report.bond_dim) <= 2
    assert_near(einsum_of(ring), before)


def test_svdr_gives_a_tree_random_signs():
    tree = Tree([2, 1], [[3, 3, 6], [6, 6, 2]], **F64)
    tree.replace_tensors({node: torch.randn_like(node.tensor) for node in tree.leaf_nodes.values()})
    signed, expected = tree.copy(), einsum_of(tree)
    tree.canonicalize(), signed.canonicalize("svdr")
    assert_near(einsum_of(signed), expected)
    assert_near(signed.weights_0.abs(), tree.weights_0.abs())
    assert (signed.weights_0 * tree.weights_0 < 0).any()
