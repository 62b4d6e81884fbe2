"""What is computed on cores directly is right whatever their scales and gauge."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import assert_near, dense_state, einsum_of
from tnlib.decompositions import mat_to_mpo, tt_rss, vec_to_mps
from tnlib.embeddings import poly
from tnlib.linalg.scales import times_power
from tnlib.models import MPO, MPS, BornMachine, MPOLinear, Tree

F64 = {"dtype": torch.float64}
# The largest exponent that a core is given, and the error that rounding may cause.
LIMITS = {
    torch.float16: (6, 2e-2),
    torch.float32: (100, 2e-5),
    torch.float64: (830, 1e-9),
    torch.complex128: (830, 1e-9),
}


def wide(tensor):
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float64))


def dense(model):
    return dense_state(MPS(tensors=[wide(core) for core in model.tensors])).detach()


def entropy_of(state, n_left):
    matrix = state.flatten(n_left).flatten(0, -2)
    shares = torch.linalg.svdvals(matrix / matrix.norm()).square()
    return torch.special.entr(shares).sum()


def drifted(cores, steps):
    """Return the same chain with these exponents, which sum to 0, moved into its cores."""
    pairs = zip(cores, torch.tensor(steps, **F64), strict=True)
    return MPS(tensors=[times_power(wide(core), step).to(core.dtype) for core, step in pairs])


@st.composite
def sums(draw, boundaries=("obc",), dtypes=tuple(LIMITS)):
    """A sum of chains whose scales part and meet again, its dense array, and a tolerance."""
    dtype, boundary = draw(st.sampled_from(dtypes)), draw(st.sampled_from(boundaries))
    most, tolerance = LIMITS[dtype]
    torch.manual_seed(draw(st.integers(0, 999)))
    terms, expected = [], 0
    for _ in range(2):
        bonds = draw(st.lists(st.integers(1, 3), min_size=6, max_size=6))
        plain = MPS(
            6, 2, bonds[: 5 + (boundary == "pbc")], boundary, init_method="randn", dtype=dtype
        )
        steps = draw(st.lists(st.sampled_from([0, 5, most // 4, most]), min_size=3, max_size=3))
        steps = draw(st.permutations([*steps, *[-step for step in steps]]))
        terms.append(drifted(plain.closed_cores(), steps))
        expected = expected + dense(plain)
    return terms[0] + terms[1], expected, tolerance


@given(
    sums(("obc", "pbc")),
    st.sampled_from([{}, {"mode": "qr"}, {"mode": "svdr"}, {"orthogonalize": True}, {"rank": 6}]),
    st.integers(0, 5),
    st.booleans(),
)
@settings(max_examples=25)
def test_canonicalize_keeps_both_terms_of_a_sum(case, options, center, renormalize):
    model, expected, tolerance = case
    report = model.canonicalize(center, renormalize=renormalize, **options)
    assert_near(dense(model), expected, tolerance)
    assert report.relative_error < 1e-9


@given(sums(("obc", "pbc"), [torch.float64, torch.complex128]), st.integers(1, 3))
@settings(max_examples=12)
def test_the_reported_error_is_the_true_one(case, rank):
    model, expected, _ = case
    report = model.canonicalize(rank=rank)
    error = (dense(model) - expected).norm() / expected.norm()
    assert max(model.bond_dim) <= rank
    assert report.relative_error == pytest.approx(error.item(), abs=1e-9)


@given(sums(), st.integers(0, 4))
@settings(max_examples=15)
def test_entropy_and_the_univocal_form_of_a_sum(case, site):
    model, expected, tolerance = case
    entropy, log_norm = model.entropy(site, renormalize=True)
    assert entropy.item() == pytest.approx(entropy_of(expected, site + 1).item(), abs=tolerance)
    assert log_norm.item() == pytest.approx(expected.norm().log().item(), abs=tolerance)
    model.canonicalize_univocal()
    assert_near(dense(model), expected, tolerance)


@given(sums())
@settings(max_examples=6)
def test_samples_of_a_sum_follow_its_probabilities(case):
    model, expected, _ = case
    machine, exact = BornMachine(tensors=model.tensors), expected.abs().square()
    found = machine.sample(8000)[:, 0].double().mean()
    assert found.item() == pytest.approx((exact[1].sum() / exact.sum()).item(), abs=0.03)
    filled = machine.inpaint(torch.ones(4000, 6).long(), torch.arange(6) != 2)
    options = exact[1, 1, :, 1, 1, 1]
    assert filled[:, 2].double().mean().item() == pytest.approx(
        (options[1] / options.sum()).item(), abs=0.04
    )


def test_known_values_may_favour_each_term_by_more_than_the_range():
    a, b = [MPS(tensors=[torch.tensor(it).view(1, 2, 1)] * 101) for it in ([1, 1e-9], [1e-9, 1])]
    machine, x = BornMachine(tensors=(a + b).tensors), (torch.arange(101) > 50).long()
    filled = machine.inpaint(x.expand(400, 101), torch.arange(101) != 50)
    assert filled[:, 50].double().mean().item() == pytest.approx(0.5, abs=0.1)


def test_terms_may_drift_by_their_bonds_alone():
    """No entry shows it: the first term grows by adding up its 8 directions."""
    flat, half = torch.full((8, 1, 8), 1.0, **F64), 400
    cores = [flat[:1], *[flat] * half, *[flat / 64] * half, flat[:, :, :1] / 8]
    model = MPS(tensors=cores) + MPS(tensors=[torch.ones(1, 1, 1, **F64)] * len(cores))
    model.canonicalize(rank=1)
    assert math.prod(core.item() for core in model.tensors) == pytest.approx(2)


@pytest.mark.parametrize(
    ("dtype", "exponent"), [(torch.float32, 70), (torch.float32, 100), (torch.float64, 830)]
)
@pytest.mark.parametrize("sign", [1, -1])
def test_boundary_vectors_are_absorbed_at_any_scale(dtype, exponent, sign):
    model = MPS(6, 2, 3, init_method="randn", dtype=dtype)
    expected, big = dense(model), 2.0 ** (sign * exponent)
    for node in (model.left_node, model.mats_env[0]):
        node.tensor = node.tensor.detach() * big
    for node in model.mats_env[2:4]:
        node.tensor = node.tensor.detach() / big
    assert_near(dense(model), expected, 1e-5)
    assert_near(dense(model + model), 2 * expected, 1e-5)
    assert_near(model.entropy(2).double(), entropy_of(expected, 3), 1e-5)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_a_state_that_its_cores_cannot_hold_is_refused(scale):
    model = MPS(2, 2, 2, init_method="randn")
    model.replace_tensors(
        {node: node.tensor.detach() * scale for node in model.leaf_nodes.values()}
    )
    with pytest.raises(OverflowError, match="wider dtype"):
        model.canonicalize()


@pytest.mark.parametrize("scale", [1e-250, 1e250])
def test_truncation_does_not_depend_on_a_common_scale(scale):
    plain = MPO(5, 2, 2, 4, **F64)
    scaled = MPO(tensors=[core * scale for core in plain.tensors])
    reports = [model.canonicalize(cum_percentage=0.7) for model in (plain, scaled)]
    assert reports[0].bond_dim == reports[1].bond_dim
    assert reports[0].relative_error == pytest.approx(reports[1].relative_error)


@pytest.mark.parametrize("boundary", ["obc", "pbc"])
def test_a_tiny_error_is_resolved(boundary):
    a, b = [MPS(6, 2, bond, boundary, init_method="randn", **F64) for bond in (2, 1)]
    first, *others = b.tensors
    model = a + MPS(tensors=[first * 1e-9, *others])
    before, report = dense(model), model.canonicalize(rank=2, orthogonalize=True)
    error = ((dense(model) - before).norm() / before.norm()).item()
    assert 1e-13 < error < 1e-7
    assert report.relative_error == pytest.approx(error, rel=1e-2, abs=0)


@given(st.sampled_from(list(LIMITS)), st.integers(0, 999), st.sampled_from([None, 1, 2]))
@settings(max_examples=25)
def test_a_tree_is_canonicalized_in_any_gauge(dtype, seed, rank):
    torch.manual_seed(seed)
    tree, (most, tolerance) = Tree([4, 2, 1], [[2, 2, 3], [3, 3, 2], [2, 2, 3]]), LIMITS[dtype]
    nodes = [node for layer in tree.layers for node in layer]
    cores = [torch.randn(node.shape, dtype=dtype) for node in nodes]
    reference = tree.copy()
    reference.replace_tensors(
        dict(zip(reference.leaf_nodes.values(), map(wide, cores), strict=True))
    )
    for child in range(6):  # A scale on each direction of each bond, and its inverse above.
        gauge = 2.0 ** torch.randint(-most // 3, most // 3, cores[child].shape[-1:], **F64)
        parent, above = 4 + child // 2, gauge.view(-1, *[1] * (2 - child % 2))
        cores[child], cores[parent] = cores[child] * gauge, cores[parent] / above
    tree.replace_tensors({node: core.to(dtype) for node, core in zip(nodes, cores, strict=True)})
    expected, report = einsum_of(reference), tree.canonicalize(rank=rank)
    reference.replace_tensors(
        {
            old: wide(new.tensor)
            for old, new in zip(reference.leaf_nodes.values(), nodes, strict=True)
        }
    )
    error = ((einsum_of(reference) - expected).norm() / expected.norm()).item()
    assert report.relative_error == pytest.approx(error, abs=tolerance)
    assert rank or error < tolerance


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(torch.float16, 1.5e4), *[(torch.float32, s) for s in (1e-30, 1e30)], (torch.float64, 1e250)],
)
@pytest.mark.parametrize("renormalize", [False, True])
def test_dense_tensors_split_at_any_scale(dtype, scale, renormalize):
    tensor = (torch.rand(4, 4, 4, 4, **F64) * scale).to(dtype)
    for split, kind in ((vec_to_mps, MPS), (mat_to_mpo, MPO)):
        first, *others = map(wide, split(tensor, renormalize=renormalize))
        found = einsum_of(kind(tensors=[first / scale, *others]))
        assert_near(found, wide(tensor) / scale, LIMITS[dtype][1])


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_layers_and_functions_are_tensorized_at_any_scale(scale):
    linear = torch.nn.Linear(12, 9, bias=False).requires_grad_(False)
    linear.weight *= scale
    assert_near(MPOLinear.from_linear(linear).weight, linear.weight, 1e-5)
    options = {"rank": 3, "verbose": False, "return_info": True}
    _, info = tt_rss(lambda x: x.sum(1) * scale, poly, torch.rand(9, 4), **options)
    assert info["val_eps"] < 1e-4


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("kind", ["random", "padded", "product", "repeated", "drifted"])
def test_entropy_has_the_gradient_of_the_dense_state(kind, dtype):
    cores = MPS(4, 2, 3, init_method="randn", dtype=dtype).closed_cores()
    cores = [core.detach().clone() for core in cores]
    if kind in ("padded", "drifted"):
        cores[0][:, :, 2], cores[2][0] = 0, 0
    if kind == "product":
        cores[1][:, :, 1:] = 0
    if kind == "repeated":
        cores = [torch.zeros_like(core) for core in cores]
        for core in cores:
            core[0, 0, 0] = core[-1, 1, -1] = 1
    gauge = torch.tensor([1, 2.0**300 if kind == "drifted" else 1, 1], **F64)

    def value(a, b, c, d):
        tensors = [a, b * gauge, c / gauge[:, None, None], d]
        named = {f"param_mats_env_node_({i})": core for i, core in enumerate(tensors)}
        model = MPS(tensors=tensors, packed=False)
        model.forward = lambda: sum(model.entropy(1, renormalize=True))
        return torch.func.functional_call(model, named, ())

    def reference(*cores):
        state = torch.einsum("xia,ajb,bkc,clx->ijkl", *cores)
        return entropy_of(state, 2) + state.norm().log()

    cores = [core.requires_grad_() for core in cores]
    change, step = [torch.randn_like(core) for core in cores], 1e-6
    gradients = torch.autograd.grad(value(*cores), cores)
    ends = [
        reference(*[a + h * b for a, b in zip(cores, change, strict=True)]) for h in (step, -step)
    ]
    slope = sum((g.conj() * b).real.sum() for g, b in zip(gradients, change, strict=True))
    assert slope.item() == pytest.approx((ends[0] - ends[1]).item() / (2 * step), abs=1e-6)
    if kind == "random":
        assert torch.autograd.gradgradcheck(value, cores, fast_mode=True)
