import math

import pytest
import torch

import tnlib as tn
from tnlib import embeddings

X = torch.tensor([[0.0, 0.3, 1.0]], dtype=torch.float64)


@pytest.mark.parametrize(
    ("function", "component"),
    [
        (embeddings.Poly(3), lambda x, k: x**k),
        (embeddings.AddOnes(), lambda x, k: x**k),
        (
            embeddings.Unit(4),
            lambda x, k: (
                math.comb(3, k) ** 0.5
                * math.cos(x * math.pi / 2) ** (3 - k)
                * math.sin(x * math.pi / 2) ** k
            ),
        ),
        (
            embeddings.Fourier(4),
            lambda x, k: (
                2**0.5 * (math.cos if k % 2 else math.sin)(2 * math.pi * x * ((k + 1) // 2))
                if k
                else 1
            ),
        ),
        (embeddings.Basis(4), lambda x, k: min(int(4 * x), 3) == k),
    ],
)
def test_components_follow_their_formulas(function, component):
    expected = [[[component(x, k) for k in range(function.dim)] for x in X[0].tolist()]]
    torch.testing.assert_close(function(X), torch.tensor(expected, dtype=X.dtype))


def test_the_new_axis_goes_where_it_is_asked():
    assert embeddings.unit(X, 4, axis=1).shape == (1, 4, 3)
    assert embeddings.unit(X, 1).tolist() == [[[1], [1], [1]]]
    assert embeddings.basis(torch.tensor([2, 0]), 3, axis=0).tolist() == [[0, 1], [0, 0], [1, 0]]
    assert embeddings.discretize(X, level=2, base=3).tolist() == [[[0, 0], [0, 2], [2, 2]]]


def test_values_out_of_range_are_refused():
    for call in (
        lambda: embeddings.discretize(X * 255, 1),
        lambda: embeddings.Basis(2)(X - 1),
        lambda: embeddings.basis(torch.tensor([2])),
    ):
        with pytest.raises(ValueError, match="takes values in"):
            call()


def test_a_compiled_model_refuses_codes_out_of_range():
    layer = tn.models.MPSLayer(5, out_dim=2, bond_dim=2, embedding=tn.embeddings.Basis(2))
    for model in (layer, tn.models.BornMachine(4, 2, 2)):
        torch.compiler.reset()
        x = torch.tensor([[0, 1, 1, 0]])
        expected, compiled = model(x), torch.compile(model, fullgraph=True, backend="eager")
        torch.testing.assert_close(compiled(x), expected)
        with pytest.raises(RuntimeError, match=r"from 0 to 1|in \[0, 1\]"):
            compiled(2 * x)
