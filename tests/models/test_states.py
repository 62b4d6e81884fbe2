"""Queries on states, sampling, grids and decompositions, against dense arrays."""

import math

import pytest
import torch

import tnlib as tn
from tests.helpers import assert_near, assert_unchanged, dense_state, einsum_of, snapshot
from tnlib.decompositions import mat_to_mpo, tt_rss, vec_to_mps
from tnlib.models import MPO, MPS, PEPS, BornMachine, MPOLinear, MPSData, MPSLayer

F64 = {"dtype": torch.float64}


@pytest.fixture(
    params=[("obc", torch.float64), ("obc", torch.complex128), ("pbc", torch.complex128)]
)
def build(request):
    boundary, dtype = request.param
    return lambda **options: MPS(6, 2, 3, boundary, init_method="randn", dtype=dtype, **options)


def test_queries_match_the_dense_state_and_change_nothing(build, device):
    if device == "mps":
        pytest.skip("Apple's device has no double precision")
    a, b = build().to(device), build().to(device)
    x = torch.rand(2, 6, 2, device=device, **F64)
    before, output, (u, v) = snapshot(a), a(x), map(dense_state, (a, b))
    phase, log = a.inner(b, log_scale=True)
    assert_near(a.norm(), u.norm())
    assert_near(a.inner(b), (u.conj() * v).sum())
    assert_near(phase * log.exp(), a.inner(b))
    assert_near(dense_state(a + b), u + v)
    density = torch.einsum("abcdef,aBcdEf->beBE", u, u.conj())
    assert_near(a.reduced_density([0, 2, 3, 5], renormalize=False), density)
    assert_near(a.reduced_density([0, 2, 3, 5]), density / u.norm() ** 2)
    assert_unchanged(a, before)
    assert torch.equal(a(x), output)


def test_marginals_and_operators_on_the_outputs(build):
    model, x = build(out_features=[1, 4]), torch.rand(3, 4, 2, **F64)
    y, operator = model(x), MPO(2, 2, 2, 3, dtype=model.weights_0.dtype)
    matrix, dense = torch.randn(2, 2, dtype=y.dtype), einsum_of(operator)
    assert_near(model(x, marginalize_output=True), torch.einsum("aij,bij->ab", y.conj(), y))
    between = torch.einsum("aij,ik,jl,bkl->ab", y.conj(), matrix, matrix, y)
    assert_near(model(x, marginalize_output=True, embedding_matrices=matrix), between)
    applied = torch.einsum("aij,ikjl->akl", y, dense)
    assert_near(model(x, mpo=operator), applied)
    assert_near(
        model(x, marginalize_output=True, mpo=operator),
        torch.einsum("aij,ikjl,bkl->ab", y.conj(), dense, y),
    )


def test_inputs_can_be_reordered_and_made_outputs():
    model, x = MPS(8, 2, 3, init_method="randn", **F64), torch.rand(3, 8, 2, **F64)
    expected, order = model(x), torch.randperm(8).tolist()
    model.in_features = order
    assert_near(model(x[:, order]), expected)
    model.out_features = range(8)
    assert_near(model(), dense_state(model))


def test_entropy_is_that_of_the_normalized_state():
    model = MPS(6, 2, 4, init_method="randn", **F64)
    state = dense_state(model).view(8, 8)
    expected = torch.special.entr(torch.linalg.svdvals(state / state.norm()) ** 2).sum()
    assert_near(model.entropy(2), expected)
    assert_near(model.entropy(2, renormalize=True)[1], state.norm().log())


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_the_univocal_form_does_not_depend_on_the_gauge(dtype):
    model = MPS(6, 2, 3, init_method="randn", dtype=dtype)
    state, other = dense_state(model), MPS(tensors=vec_to_mps(dense_state(model)))
    model.canonicalize_univocal(), other.canonicalize_univocal()
    assert_near(dense_state(model), state)
    assert_near(model.weights_0, other.weights_0, 1e-7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_samples_follow_the_exact_probabilities(dtype):
    machine = BornMachine(tensors=MPS(4, 3, 3, init_method="randn", dtype=dtype).tensors)
    states, codes = torch.cartesian_prod(*[torch.arange(3)] * 4), torch.tensor([27, 9, 3, 1])
    exact = machine.log_prob(states).exp().detach()
    assert_near(exact, (dense_state(machine) / machine.norm()).abs().square().flatten(), 1e-4)
    found = torch.bincount(machine.sample(40_000) @ codes, minlength=81) / 40_000
    assert (found - exact).abs().sum() < 0.05
    known = torch.tensor([False, True, False, True])
    x = torch.tensor([9, 2, 9, 0]).expand(40_000, 4)
    given = exact * (states[:, known] == x[0, known]).all(1)
    found = torch.bincount(machine.inpaint(x, known) @ codes, minlength=81) / 40_000
    assert (found - given / given.sum()).abs().sum() < 0.03


def test_a_born_machine_learns_and_stays_finite_at_784_sites():
    patterns = torch.rand(2, 784) > 0.5
    machine = BornMachine(784, 2, 4)
    assert machine(patterns).tolist() == pytest.approx([-784 * 0.693] * 2, rel=0.05)
    history = tn.fit(machine, patterns.repeat(64, 1), epochs=2, progress=False)
    assert history.loss[-1] < history.loss[0] < 5
    assert (machine.sample(9)[:, None] == patterns).sum(2).amax(1).median() > 770
    with pytest.raises(ValueError, match="binarize"):
        machine(torch.rand(2, 784))


@pytest.mark.parametrize("boundary", [("obc", "obc"), ("pbc", "obc"), ("obc", "pbc")])
@pytest.mark.parametrize("side", ["up", "down", "left", "right"])
def test_a_truncated_grid_is_close_to_the_exact_one(side, boundary):
    model = PEPS(4, 4, 2, 2, boundary, embedding=tn.embeddings.Poly(1), **F64)
    x = torch.rand(3, 16, **F64)
    exact, rough = model(x, max_bond=256), model(x, from_side=side, max_bond=3)
    assert "Split " in model.explain(from_side=side, max_bond=3)
    assert_near(rough, exact, 1e-2)
    assert_near(*[torch.autograd.grad(y.sum(), model.weights_0)[0] for y in (rough, exact)], 0.2)


def test_an_operator_on_a_batch_of_states_is_a_dense_layer():
    matrix, x = torch.randn(2, 3, 4, 2, 3, 2, **F64), torch.randn(5, 2, 4, 3, **F64)
    x[0] = 0
    operator, states = MPO(tensors=mat_to_mpo(matrix, renormalize=True)), MPSData(3, [2, 4, 3], 1)
    for batch in (x, 2 * x, x[:2]):
        states.add_data(vec_to_mps(batch, n_batches=1, renormalize=True))
        assert_near(operator(mps=states), torch.einsum("aibjck,nabc->nijk", matrix, batch))


def test_truncated_decompositions_find_the_rank():
    state = dense_state(MPS(6, 3, 2, init_method="randn")).detach()
    model = MPS(tensors=vec_to_mps(state, cum_percentage=0.99999))
    assert model.bond_dim == [2] * 5
    assert_near(dense_state(model), state, 1e-4)


@pytest.mark.parametrize("sizes", [(1, 1), (7, 3), (97, 101), (784, 10)])
@pytest.mark.parametrize("n_cores", [None, 3])
def test_any_linear_layer_converts_exactly(sizes, n_cores):
    linear, x = torch.nn.Linear(*sizes, **F64), torch.randn(2, 3, sizes[0], **F64)
    layer = MPOLinear.from_linear(linear, n_cores=n_cores)
    assert_near(layer(x), linear(x))
    assert_near(layer.weight, linear.weight)


@pytest.mark.parametrize("position", [None, 0, 2, 6])
def test_sketching_recovers_a_planted_model(position):
    embedding = tn.embeddings.Unit(2)
    options = {"init_method": "randn", "embedding": embedding, **F64}
    target = (
        MPS(6, 2, 3, **options) if position is None else MPSLayer(7, 2, 4, 3, position, **options)
    )
    domain = [torch.tensor([0.1 * i, 0.9], **F64) for i in range(6)]
    samples, x = torch.rand(30, 6, **F64), torch.rand(50, 6, **F64)
    cores, info = tt_rss(
        target,
        embedding,
        samples,
        domain=domain,
        out_position=position,
        rank=5,
        verbose=False,
        return_info=True,
    )
    found = MPS(tensors=cores, out_features=target.out_features, embedding=embedding)
    assert_near(found(x), target(x), 1e-6)
    assert max(found.bond_dim) == 3
    assert info["val_eps"] < 1e-6


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_scaled_products_keep_their_sign(dtype):
    state = MPS(40, 2, 3, init_method="canonical", dtype=dtype)
    first, *others = state.tensors
    opposite, x = MPS(tensors=[-first, *others]), torch.randn(9, 40, 2, dtype=dtype)
    phase, log = state.inner(opposite, log_scale=True)
    assert phase == -1
    assert_near(-log.exp(), state.inner(opposite), 1e-4)
    assert_near(log, 2 * state.norm(log_scale=True), 1e-5)
    assert_near(opposite(x), -state(x), 1e-5)


def test_the_log_norm_of_wide_positive_cores_is_finite():
    exact = (math.log(2) * 20 + 2 * math.log(200) * 19) / 2
    assert MPS(20, 2, 200, init_method="ones").norm(log_scale=True).item() == pytest.approx(
        exact, 1e-5
    )


def test_inpainting_a_complex_machine_follows_its_conditional():
    state = MPS(4, 2, 3, init_method="randn", dtype=torch.complex128)
    machine, x = BornMachine(tensors=state.tensors), torch.ones(6000, 4).long()
    exact = dense_state(state).detach().abs().square()[:, :, 1].sum(2)
    filled = machine.inpaint(x, torch.arange(4) == 2)
    found = torch.bincount(2 * filled[:, 0] + filled[:, 1], minlength=4) / len(x)
    assert (found - exact.flatten() / exact.sum()).abs().max() < 0.025
