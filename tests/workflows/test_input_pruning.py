"""Pruning the sites and input directions of chains and trees."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import tnlib as tn
from tests.helpers import assert_near, assert_unchanged, count, snapshot
from tnlib.embeddings import Basis, Poly, Unit, poly
from tnlib.errors import PrunedInputsError
from tnlib.models import MPS, BornMachine, ConvMPSLayer, MPSLayer, Tree
from tnlib.pruning.bonds import find_bonds, sizes_of
from tnlib.pruning.candidates import Candidates
from tnlib.training.data import as_source

F64 = {"dtype": torch.float64}
NOISY = {"std": 0.2, **F64}
BUILDERS = {
    "open": lambda: MPSLayer(13, None, 3, 4, embedding=Poly(3), **NOISY),
    "ring": lambda: MPSLayer(13, None, 3, 4, 0, "pbc", embedding=Unit(2), packed=False, **NOISY),
    "scalar ring": lambda: MPS(12, None, 4, "pbc", embedding=Poly(3), **NOISY),
    "shuffled": lambda: MPS(
        14, 4, 4, in_features=[13, 0, 5, 1, 2, 9, 4, 6, 8, 10, 11, 12], embedding=Poly(3), **NOISY
    ),
    "function": lambda: MPSLayer(13, None, 3, 4, 12, embedding=lambda x: poly(x, 3), **NOISY),
    "tree": lambda: Tree([6, 3, 1], [[4, 4, 4], [4, 4, 5], [5, 5, 5, 3]], embedding=Poly(3), **F64),
}


def samples(n=200, n_inputs=12):
    return torch.rand(n, n_inputs, **F64)


def pruned(name="open", keep=0.3):
    model, x = BUILDERS[name](), samples()
    x[:, [0, 4, 5]] = 0.3
    return model, tn.prune(model, x, keep=keep).model, x


@settings(max_examples=20)
@given(
    st.sampled_from(list(BUILDERS)),
    st.lists(st.floats(0, 1), min_size=1, max_size=2),
    st.integers(0, 99),
)
def test_any_level_gives_a_sound_model_that_can_be_pruned_again(name, depths, seed):
    torch.manual_seed(seed)
    whole = model = BUILDERS[name]()
    x = samples(32) * torch.rand(12) ** 2
    for depth in depths:
        candidates = Candidates(model, as_source(x, model), False)
        level = round(candidates.first + depth * (candidates.last - candidates.first))
        model = candidates.pruned(level)
        assert count(model) <= candidates.n_parameters(level)
        assert sorted(sizes_of(find_bonds(model))) == sorted(candidates.ranks(level))
    stored = [it for it in model.state_dict().items() if it[1].is_floating_point()]
    assert count(model) == sum(it.numel() for key, it in stored if key != "input_weights")
    spoilt = torch.full_like(x, torch.nan)
    spoilt[:, model.kept_inputs] = x[:, model.kept_inputs]
    assert torch.equal(model(spoilt), model(x))
    fresh = BUILDERS[name]()
    fresh.load_state_dict(model.state_dict())
    assert torch.equal(fresh(x), model(x))
    fresh.load_state_dict(whole.state_dict())
    assert torch.equal(fresh(x), whole(x))
    assert fresh.input_table is None


@pytest.mark.parametrize("name", BUILDERS)
def test_inputs_that_are_constant_go_without_any_loss(name):
    model, x = BUILDERS[name](), samples(400)
    x[:, [0, 1, 2, 3, 7, 11]] = 0.3
    errors = {}
    for size in range(count(model), count(model) // 4, -count(model) // 10):
        result = tn.prune(model, x, max_params=size)
        errors[tuple(result.kept_inputs)] = result.error
        if len(result.kept_inputs) <= 6:
            break
    assert all({4, 5, 6, 8, 9, 10} <= set(kept) for kept in errors)
    assert min(error for kept, error in errors.items() if len(kept) <= 8) < 1e-6


def test_binary_inputs_keep_two_directions_without_any_loss():
    model, x = BUILDERS["open"](), samples().round()
    small = tn.prune(model, x, keep=0.65).model
    assert small.input_ranks.count(2) > 4
    assert min(small.input_ranks) == 2
    assert_near(small(x), model(x), 1e-4)


def test_cores_of_any_scale_are_absorbed():
    model, x = MPSLayer(201, None, 3, 2, 200, embedding=Poly(1), std=0.02), torch.rand(64, 200)
    scales = [1e-9] * 100 + [1e9] * 100 + [1]
    model.initialize([core * scale for core, scale in zip(model.tensors, scales, strict=True)])
    x[:, :-60] = 0.5
    small = tn.prune(model, x, max_params=494).model
    assert small.kept_inputs[-60:] == list(range(140, 200))
    assert len(small.kept_inputs) < 63
    assert_near(small(x), model(x), 1e-3)


def test_sites_beat_bonds_alone_on_real_digits(trained, digits):
    results = [tn.prune(trained, digits.train, keep=0.15, bonds_only=it) for it in (False, True)]
    ours, bonds = [tn.evaluate(it.model, digits.test).accuracy for it in results]
    assert ours > bonds + 0.03
    assert 0 not in results[0].kept_inputs  # That corner is always blank.
    assert (
        results[1].kept_inputs
        == tn.prune(trained, digits.train, rank=2).kept_inputs
        == [*range(64)]
    )
    assert f"{len(results[0].kept_inputs)} inputs" in repr(results[0])
    ax = tn.plots.kept_inputs(results[0], (8, 8), digits.train.x.mean(0))
    marked = [int(8 * row + column) for column, row in ax.collections[0].get_offsets()]
    assert marked == results[0].kept_inputs
    assert tn.plots.bond_sizes(results[0].model, (8, 8)).images[0].get_array().count() == len(
        marked
    )


def test_embedded_input_and_lists_of_other_sizes_are_taken_as_before():
    model = MPSLayer(9, [2, 3, 4, 5, 2, 3, 4, 5], 3, 4, **NOISY)
    values = samples(100, 8)
    values[:, 2] = 1
    x = [poly(values[:, i], dim - 1) for i, dim in enumerate(model.in_dim)]
    small = tn.prune(model, (x, model(x).detach()), keep=0.7).model
    assert 2 not in small.kept_inputs
    assert small.in_dim == model.in_dim
    assert_near(small(x), model(x), 0.01)
    with pytest.raises(tn.ShapeError, match="list of 8"):
        small(x[1:])
    model, x = MPSLayer(9, 3, 3, 4, **NOISY), poly(values)
    small = tn.prune(model, x, keep=0.8).model
    assert_near(small(x), model(x), 0.01)
    with pytest.raises(tn.ShapeError, match=r"\(batch, 8, 3\)"):
        small(x[:, small.kept_inputs])


def test_a_category_that_the_sample_lacks_still_gives_a_sensible_output():
    model = MPSLayer(11, None, 3, 6, embedding=Basis(5), std=0.02, **F64)
    small = tn.prune(model, torch.randint(4, (500, 10)), keep=0.6).model
    assert small.input_maps
    unseen = torch.full((1, 10), 4)
    assert_near(small(unseen), model(unseen), 0.3)


def test_chains_inside_larger_modules_lose_inputs(tmp_path):
    def build():
        sliding = ConvMPSLayer(3, 2, 3, 3, embedding=Poly(2), std=0.1)
        last = MPSLayer(9, None, 3, 4, embedding=Poly(2), std=0.1)
        return nn.Sequential(sliding, nn.Flatten(), nn.Sigmoid(), last)

    model, x = build(), torch.rand(64, 1, 4, 4)
    x[:, :, :2] = 0
    small = tn.prune(model, x, keep=0.5).model
    assert min(small[0].kept_inputs) >= 3
    assert_near(small(x), model(x), 0.02)
    tn.save(small, tmp_path / "small")
    for into in (None, build()):
        assert torch.equal(tn.load(tmp_path / "small", into=into)(x), small(x))


class Normalized(nn.Module):
    def __init__(self):
        super().__init__()
        self.state = MPS(12, None, 4, embedding=Unit(2), init_method="randn", **F64)

    def forward(self, x):
        return self.state(x) / self.state.norm()


class Reversed(MPSLayer):
    def contract(self):
        return super().contract() * -1


@pytest.mark.parametrize(
    "build",
    [
        Normalized,
        lambda: BornMachine(12, 2, 4, **F64),
        lambda: Reversed(13, None, 3, 4, embedding=Poly(2), **NOISY),
    ],
)
def test_models_that_need_all_their_sites_keep_them(build):
    x = samples().round()
    x[:, :6] = 0
    result = tn.prune(build(), x, keep=0.3)
    assert result.kept_inputs == list(range(12))
    assert result.model(x).isfinite().all()


@pytest.mark.parametrize(
    "ask",
    [
        lambda it: it.tensors,
        lambda it: it.norm(),
        lambda it: BUILDERS["open"]().inner(it),
        lambda it: it + it,
        lambda it: it.entropy(1),
        lambda it: it.reduced_density(range(12)),
        lambda it: it.canonicalize_univocal(),
        lambda it: it.initialize(),
        lambda it: setattr(it, "out_features", [0]),
        lambda it: tn.fit_sweeps(it, (samples(), torch.zeros(200, 3))),
    ],
)
def test_what_needs_whole_cores_says_so(ask):
    _, small, _ = pruned()
    before = snapshot(small)
    with pytest.raises(PrunedInputsError, match="bonds_only=True"):
        ask(small)
    assert_unchanged(small, before)


def test_canonicalize_and_rank_touch_only_the_bonds_that_are_left():
    _, small, x = pruned()
    ranks, expected = small.input_ranks, small(x)
    small.canonicalize()
    assert_near(small(x), expected)
    assert small.input_ranks == tn.prune(small, x, rank=1).model.input_ranks == ranks


@pytest.mark.parametrize("key", ["input_table", "weights_0", "weight_shapes"])
def test_a_damaged_state_changes_nothing(key):
    model, small, x = pruned()
    optimizer, expected, state = torch.optim.SGD(model.parameters()), model(x), small.state_dict()
    state[key] = state[key].flip(-1) if key == "input_table" else state[key][1:]
    with pytest.raises(RuntimeError, match="in loading"):
        model.load_state_dict(state)
    assert torch.equal(model(x), expected)
    optimizer.step()


def test_loading_other_inputs_stops_an_old_optimizer_and_keeps_cores_frozen():
    model, small, _ = pruned("ring", 0.5)
    optimizer, frozen = (
        torch.optim.SGD(model.parameters()),
        copy.deepcopy(model).requires_grad_(False),
    )
    for it in (model, frozen):
        it.load_state_dict(small.state_dict())
    assert not any(it.requires_grad for it in frozen.parameters())
    with pytest.raises(RuntimeError, match="build a new optimizer"):
        optimizer.step()
