"""The chain kernel's back ends against an obvious loop in float64."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import Counting, assert_near
from tnlib.compiler import cost, ops
from tnlib.compiler.layouts import NO_FEATURE, ChainLayout, Segment, Site
from tnlib.kernels import chain
from tnlib.kernels.chain import cpu, portable, tree
from tnlib.models import MPSLayer
from tnlib.rpn import taylor_network


def random_layout(random, most_bond=20, most_sites=12, rings=True, maps=True):
    """Ragged segments, with their cores in several weights, with gaps, and features in any order."""
    sizes, segments, dims = [0] * random.integers(1, 4), [], []
    share_mapped = maps * random.choice([0, 0.6])
    for _ in range(random.integers(1, 4)):
        bonds = random.integers(1, most_bond + 1, random.integers(2, most_sites + 2)).tolist()
        bonds[0] = int(random.choice([1, 1, 3])) if rings else 1
        sites = []
        for i in range(len(bonds) - 1):
            is_boundary = i == 0 and bonds[0] == 1 and len(bonds) > 2 and random.random() < 0.5
            phys = 1 if is_boundary else int(random.choice([1, 2, 3, 3, 19]))
            weight = int(random.integers(len(sizes)))
            sites.append(
                Site(
                    weight,
                    sizes[weight],
                    NO_FEATURE if is_boundary else len(dims),
                    bonds[i],
                    phys,
                    bonds[i + 1],
                )
            )
            sizes[weight] += sites[-1].numel + int(random.choice([0, 0, 5]))
            if not is_boundary and random.random() < share_mapped:
                weight, rows = int(random.integers(len(sizes))), int(random.choice([1, 3, 5, 21]))
                sites[-1] = Site(*sites[-1][:6], weight, sizes[weight], rows)
                sizes[weight] += sites[-1].map_numel
            dims += [] if is_boundary else [sites[-1].n_columns]
        segments.append(Segment(tuple(sites), bool(random.integers(2))))
    order = random.permutation(len(dims)) if random.random() < 0.3 else np.arange(len(dims))
    columns = dict(
        zip(order.tolist(), np.cumsum([0, *np.array(dims)[order]]).tolist(), strict=False)
    )
    placed = [
        segment._replace(
            sites=tuple(s._replace(column=columns.get(s.column, NO_FEATURE)) for s in segment.sites)
        )
        for segment in segments
    ]
    return ChainLayout(tuple(placed), tuple(size + 1 for size in sizes), sum(dims))


def reference(layout, x, weights):
    products = []
    for segment in layout.segments:
        product = torch.eye(segment.rows, dtype=x.dtype).expand(len(x), -1, -1)
        for weight, offset, column, n_in, phys, n_out, map_weight, start, rows in segment.sites:
            flat = weights[weight][offset : offset + n_in * phys * n_out]
            core = (
                flat.view(n_out, phys, n_in).permute(2, 1, 0)
                if segment.mirrored
                else flat.view(n_in, phys, n_out)
            )
            features = (
                x.new_ones(len(x), 1) if column == NO_FEATURE else x[:, column:][:, : rows or phys]
            )
            if rows:
                features = features @ weights[map_weight][start:][: rows * phys].view(rows, phys)
            product = product @ torch.einsum("bi,lir->blr", features, core)
        products.append(product.flatten(1))
    return torch.cat(products, 1)


class ThroughAutograd(NamedTuple):
    """A function like ``portable.products``, behind the interface of the other back ends."""

    products: Callable

    def forward(self, reports, layout, x, weights, keep):
        return *self.products(reports, layout, x, *weights), None

    def backward(self, layout, x, weights, saved, grad_ends, needs_x, needs_weights):
        leaves = [it.detach().requires_grad_() for it in (x, *weights)]
        ends = self.products([], layout, *leaves)[0]
        return torch.autograd.grad(ends, leaves, grad_ends, materialize_grads=True)


portable_backend = ThroughAutograd(portable.products)


def check_backend(backend, seed, batch, dtype, device="cpu", **limits):
    layout = random_layout(np.random.default_rng(seed), **limits)
    torch.manual_seed(seed)
    shapes = [(batch, layout.n_columns), *layout.sizes]
    exact = [
        torch.randn(shape, dtype=torch.promote_types(dtype, torch.float64), requires_grad=True)
        for shape in shapes
    ]
    x, *weights = [tensor.detach().to(device, dtype) for tensor in exact]
    ends, exponents, saved = backend.forward(reports := [], layout, x, weights, True)
    assert all(report.in_range for report in reports)
    widths = torch.tensor([segment.rows * segment.width for segment in layout.segments])
    scales = exponents.cpu().double().exp2().repeat_interleave(widths, 1)
    expected = reference(layout, exact[0], exact[1:]) / scales
    tolerance = 1e-9 if torch.finfo(dtype).bits == 64 else 2e-3
    assert_near(ends, expected, tolerance)
    assert torch.equal(backend.forward([], layout, x, weights, False)[0], ends)
    probe = torch.randn_like(ends)
    grads = backend.backward(layout, x, weights, saved, probe, True, True)
    wanted = torch.autograd.grad(expected, exact, probe.to(expected), materialize_grads=True)
    for grad, reference_grad in zip(grads, wanted, strict=True):
        assert_near(grad, reference_grad, tolerance)
    assert_near(
        backend.backward(layout, x, weights, saved, probe, True, False)[0], wanted[0], tolerance
    )


SEEDS, BATCHES = st.integers(0, 10**6), st.sampled_from([1, 7, 16, 33, 64, 130, 300])


@given(SEEDS, BATCHES, st.sampled_from([torch.float32, torch.float64]))
def test_the_compiled_kernel_matches_the_reference(seed, batch, dtype):
    check_backend(cpu, seed, batch, dtype)


@given(SEEDS, BATCHES)
def test_a_ring_that_computes_its_states_again_matches_the_reference(seed, batch):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cost, "MOST_RING_STATES", 0)
        check_backend(cpu, seed, batch, torch.float32)


@given(SEEDS, BATCHES)
def test_a_complex_chain_matches_the_reference_as_a_real_one(seed, batch):
    def products(reports, layout, *tensors):
        return chain._compiled_products(reports, layout, "numba", *tensors)

    check_backend(ThroughAutograd(products), seed, batch, torch.complex64, most_bond=6, maps=False)


@given(SEEDS, st.sampled_from([3, 4, 7]))
def test_any_number_of_threads_gives_the_same_result(seed, threads):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu.jit, "n_threads", lambda: threads)
        patch.setattr(cost, "MULTIPLY_ADDS_PER_THREAD", 1)
        with cpu.jit._pool:  # Tasks then run one by one, on a machine with fewer cores too.
            check_backend(cpu, seed, 100, torch.float64)


@given(SEEDS, BATCHES, st.sampled_from([torch.float32, torch.complex128]), st.booleans())
def test_the_portable_path_matches_the_reference(seed, batch, dtype, rings):
    check_backend(portable_backend, seed, batch, dtype, rings=rings)


@given(SEEDS, st.sampled_from([1, 2, 4]), st.sampled_from([torch.float32, torch.complex64]))
def test_the_quick_tree_matches_the_reference(seed, group, dtype):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cost, "cores_to_merge", lambda phys, *_: group if phys < 4 else 1)
        patch.setattr(tree, "careful", None)
        check_backend(portable_backend, seed, 5, dtype, most_bond=4, most_sites=90)


def test_the_portable_path_keeps_its_temporaries_within_the_budget(monkeypatch):
    monkeypatch.setattr(chain, "backend_for", lambda *_: "torch")
    model, x = MPSLayer(41, 2, 3, 8, boundary="pbc", std=0.1), torch.rand(200, 40, 2)
    expected = torch.autograd.grad(model(x).sum(), model.weights_0)[0]
    model.memory_budget = 200_000
    with Counting() as counted:
        found = torch.autograd.grad(model(x).sum(), model.weights_0)[0]
    assert max(counted.sizes) <= model.memory_budget
    assert_near(found, expected, 1e-4)


@pytest.mark.parametrize(
    ("build", "shape", "most_operations", "most_bytes"),
    [
        (lambda: MPSLayer(785, 3, 10, 10), (64, 784, 3), 100, 1e8),
        (lambda: MPSLayer(785, 3, 10, 50), (128, 784, 3), 100, 4e9),
        (taylor_network, (64, 784), 255, 2e7),
    ],
)
def test_a_step_on_an_accelerator_takes_few_launches(build, shape, most_operations, most_bytes):
    model, x = build().to("meta"), torch.empty(shape, device="meta")
    y = x.new_empty(len(x), dtype=torch.long)
    model(x)
    with Counting() as counted:
        torch.nn.functional.cross_entropy(model(x), y).backward()
    assert len(counted.sizes) <= most_operations
    assert sum(counted.sizes) <= most_bytes


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("batch", [3, 1100])
def test_intermediates_far_out_of_range_do_no_harm(backend, batch, monkeypatch):
    monkeypatch.setattr(chain, "backend_for", lambda *_: backend)
    sites = tuple(Site(0, 4 * i, i, 2, 1, 2) for i in range(200))
    layout = ChainLayout(
        (Segment((Site(0, 800, NO_FEATURE, 1, 1, 2), *sites), False),), (802,), 200
    )
    weights = torch.cat(
        [torch.eye(2).flatten().repeat(200), torch.tensor([1.0, -3.0])]
    ).requires_grad_()
    x = torch.tensor([2.0**40] * 100 + [2.0**-40] * 100).repeat(batch, 1)
    x[1], x[2, 150] = x[1].flip(0), 0
    mantissa, exponent = chain.chain_product(ops.ChainProduct(layout, 1), x, weights, reports=[])
    result = mantissa * exponent.clamp(max=100).exp2()[:, None]
    assert result[:3].tolist() == [[1, -3], [1, -3], [0, 0]]
    assert torch.autograd.grad(result[:2].sum(), weights)[0][-2:].tolist() == [2, 2]
