import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import assert_near
from tnlib.compiler import ops
from tnlib.kernels import layer_norm

BLOCKS = st.lists(
    st.lists(st.integers(0, 2), min_size=1, max_size=3).map(tuple), min_size=1, max_size=3
)


def formed(blocks, factors):
    outers = []
    for first, *others in blocks:
        outer = factors[first]
        for other in others:
            outer = (outer[:, :, None] * factors[other][:, None]).flatten(1)
        outers.append(outer)
    return torch.cat(outers, 1)


def check_layer_norm(sizes, blocks, batch):
    factors = [torch.randn(batch, size, dtype=torch.float64, requires_grad=True) for size in sizes]
    features = formed(blocks, factors)
    weight = torch.randn(features.shape[1], 3, dtype=torch.float64, requires_grad=True)
    expected = torch.nn.functional.layer_norm(features, features.shape[1:]) @ weight
    probe, inputs = torch.randn_like(expected), [weight, *factors]
    wanted = torch.autograd.grad(expected, inputs, probe, materialize_grads=True)
    for function in (layer_norm.layer_norm, layer_norm.portable):
        longer = [torch.cat([factor, torch.ones_like(factor[:1])]) for factor in factors]
        outputs = formed(blocks, longer) @ weight
        result = function(ops.LayerNorm(sizes, blocks), outputs, torch.cat(factors, 1))
        assert_near(result, expected, 1e-7)
        grads = torch.autograd.grad(result, inputs, probe, materialize_grads=True)
        assert_near(*[torch.cat([g.flatten() for g in own]) for own in (grads, wanted)], 1e-7)


@given(st.tuples(*[st.integers(2, 9)] * 3), BLOCKS.map(tuple), st.integers(1, 5))
def test_it_matches_layer_norm_of_the_formed_features(sizes, blocks, batch):
    check_layer_norm(sizes, blocks, batch)
