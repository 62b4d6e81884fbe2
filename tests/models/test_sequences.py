"""Uniform chains on sequences of any length."""

import pytest
import torch
from torch.utils.data import DataLoader

import tnlib as tn
from tests.helpers import assert_near
from tnlib.embeddings import Basis, Channels, Poly, QuantileSpline, Unit
from tnlib.models import UMPS, UMPSLayer


def by_hand(model, sequence):
    vectors = model.embedding(sequence.movedim(-1, 0))
    if model.input_weights is not None:
        vectors = vectors / (vectors @ model.input_weights)[:, None]
    cores = [torch.einsum("lir,i->lr", model.uniform_memory.tensor, it)[None] for it in vectors]
    for site, node in zip(model.out_features, model.out_env, strict=True):
        cores.insert(site, node.tensor.movedim(1, 0))
    product = cores[0]
    for core in cores[1:]:
        product = product @ core
    return product.diagonal(0, 1, 2).sum(1).squeeze()


@pytest.mark.parametrize(
    ("build", "channels"),
    [
        (lambda: UMPS(6, bond_dim=3, embedding=Poly(2)), ()),
        (lambda: UMPSLayer(7, out_dim=2, bond_dim=4, embedding=Unit(2)), ()),
        (lambda: UMPSLayer(7, out_dim=3, bond_dim=3, out_position=0, embedding=Channels(2)), (2,)),
    ],
)
def test_each_sequence_gives_what_it_gives_alone(build, channels):
    model = build().double()
    sequences = [torch.rand(*channels, n).double() for n in (1, 6, 2, 23, 7)]
    expected = torch.stack([by_hand(model, it) for it in sequences])
    assert_near(model(sequences), expected)
    assert_near(torch.cat([model(it[None]) for it in sequences]), expected)
    gradients = [
        torch.autograd.grad(it.sum(), [*model.parameters()]) for it in (model(sequences), expected)
    ]
    for found, wanted in zip(*gradients, strict=True):
        assert_near(found, wanted)


def test_what_padding_holds_changes_nothing():
    model, values = UMPSLayer(5, 2, 3, 3), torch.rand(2, 6, 2)
    values[0, 3:] = torch.nan
    found = model({"values": values, "lengths": torch.tensor([3, 6])})
    assert_near(found, torch.cat([model(values[:1, :3]), model(values[1:])]), 1e-5)
    with pytest.raises(ValueError, match="lengths"):
        model({"values": values, "lengths": torch.tensor([3, 7])})


@pytest.mark.parametrize("embedding", [Basis(2), QuantileSpline(3)], ids=str)
def test_fit_takes_sequences_of_mixed_lengths(embedding):
    def data(low, high):
        y = torch.randint(2, (400,))
        lengths = torch.randint(low, high, (400,)).tolist()
        return [
            (torch.rand(n) < 0.1 + 0.8 * it).long() for n, it in zip(lengths, y, strict=True)
        ], y

    model = UMPSLayer(9, out_dim=2, bond_dim=4, embedding=embedding)
    tn.fit(model, data(4, 16), epochs=6, validation=0.1, progress=False)
    x, y = data(12, 16)
    assert (tn.predict(model, x).argmax(1) == y).float().mean() > 0.9

    def collate(pairs):
        return [it for it, _ in pairs], torch.stack([label for _, label in pairs])

    loader = DataLoader(list(zip(x, y, strict=True)), 64, collate_fn=collate)
    assert tn.evaluate(model, loader).loss == pytest.approx(
        tn.evaluate(model, (x, y)).loss, rel=1e-4
    )


def test_an_embedding_is_fitted_to_a_loaders_batches_of_all_lengths():
    batches = [(torch.full((2, 3 + it), float(it)), torch.arange(2)) for it in range(5)]
    model = UMPSLayer(5, out_dim=2, bond_dim=2, embedding=tn.embeddings.Categories(5))
    tn.fit(model, torch.utils.data.DataLoader(batches, None), epochs=1, progress=False)
    assert model.embedding.values.tolist() == [[0, 1, 2, 3, 4]]
