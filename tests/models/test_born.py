"""A Born machine's marginals, conditionals and samples, against enumeration and quadrature."""

import itertools

import numpy as np
import pytest
import torch

import tnlib as tn
from tests.helpers import assert_near
from tnlib.embeddings import Basis, Fourier, Legendre, Poly
from tnlib.models import MPS, BornMachine

POINTS, WEIGHTS = [torch.tensor(it) / 2 for it in np.polynomial.legendre.leggauss(30)]
KINDS = {
    "alphabets": ([3, 2, 4], None),
    "real": ([4] * 3, Legendre(4)),
    "mixed": ([3, 4, 3], [Basis(3), Legendre(4), Fourier(3)]),
}


@pytest.fixture(params=itertools.product(KINDS, [torch.float64, torch.complex128]), ids=str)
def machine(request):
    (dims, embedding), dtype = KINDS[request.param[0]], request.param[1]
    cores = MPS(3, dims, 3, init_method="randn", dtype=dtype).tensors
    return BornMachine(tensors=cores, embedding=embedding)


def masses(machine):
    """Return a grid of all values ``(*point, site)``, and the probability that each stands for."""
    rules = [
        (torch.arange(it.dim).double(), torch.ones(it.dim))
        if not hasattr(it, "n_bins")
        else (POINTS + 0.5, WEIGHTS)
        for it in machine._alphabets
    ]
    points, weights = [
        torch.stack(torch.meshgrid(*[own.double() for own in it], indexing="ij"), -1)
        for it in zip(*rules, strict=True)
    ]
    return (
        points,
        machine(points.flatten(0, 2)).detach().exp().view(points.shape[:3]) * weights.prod(-1),
        weights,
    )


def test_probabilities_sum_to_one_and_to_their_marginals(machine):
    points, mass, weights = masses(machine)
    assert mass.sum().item() == pytest.approx(1, abs=1e-10)
    for missing in itertools.product([False, True], repeat=3):
        axes, is_missing = [i for i in range(3) if missing[i]], torch.tensor(missing)
        expected = (mass.sum(axes, keepdim=True) if axes else mass) / weights[
            ..., ~is_missing
        ].prod(-1)
        found = machine(points.masked_fill(is_missing, torch.nan).flatten(0, 2)[::97])
        assert_near(found.exp(), expected.flatten()[::97], 1e-9)


def moments(x, weights):
    centred = torch.cat([torch.ones_like(x[:, :1]), x - 0.5, (x - 0.5).square()], 1)
    return centred.T @ (centred * weights[:, None]) / weights.sum()


def test_samples_have_the_exact_moments_also_given_a_value(machine):
    points, mass, _ = masses(machine)
    count, given = 20_000, torch.full((20_000, 3), torch.nan).double()
    given[:, 1] = points[0, 1, 0, 1]
    for drawn, rows in ((machine.sample(count), slice(None)), (machine.inpaint(given), 1)):
        expected = moments(points[:, rows].reshape(-1, 3), mass[:, rows].flatten())
        assert_near(moments(drawn.double(), torch.ones(count).double()), expected, 0.03)


def test_it_is_saved_and_pruned_with_its_alphabets(machine, tmp_path):
    x = machine.sample(50)
    tn.save(machine, tmp_path / "m")
    assert_near(tn.load(tmp_path / "m")(x), machine(x), 1e-12)
    assert masses(tn.prune(machine, x, keep=0.8).model)[1].sum().item() == pytest.approx(1)


def test_values_and_embeddings_that_do_not_suit_are_refused():
    mixed = BornMachine(2, bond_dim=2, embedding=[Basis(3), Legendre(3)])
    for row, message in (([0.5, 0.5], "0 to 2 at site 0"), ([2, 1.5], r"\[0, 1\] at site 1")):
        with pytest.raises(ValueError, match=message):
            tn.evaluate(mixed, torch.tensor([row]))
    for embedding in (Poly(2), Basis(3), torch.sin):
        with pytest.raises(ValueError, match="orthonormal"):
            BornMachine(2, bond_dim=2, embedding=embedding)


def test_it_learns_real_values_from_rows_with_gaps():
    x = (torch.rand(800, 1) < 0.5) * 0.5 + 0.25 + 0.05 * torch.randn(800, 4).clamp(-3, 3)
    machine = BornMachine(4, bond_dim=4, embedding=Legendre(10))
    history = tn.fit(machine, tn.RandomMissing(0.2)(x[:600]), epochs=2, progress=False)
    assert history.loss[0] < -3  # The start has learnt most of it.
    assert machine(x[600:]).mean() > 4.5  # The truth has 5.6.


def test_the_start_wastes_nothing_on_unused_symbols(digits):
    scores = []
    for phys_dim in (2, 10):
        machine = BornMachine(64, phys_dim, 8)
        machine.adapt_to(digits.train.x > 0.5)
        scores.append(machine(digits.test.x > 0.5).mean().item())
    assert scores[1] > scores[0] - 0.3


def test_a_sample_has_the_label_that_was_asked_for(digits):
    images, labels = (digits.train.x > 0.5).float(), digits.train.y
    machine = BornMachine(65, [10, *[2] * 64], 20)
    machine.adapt_to(torch.cat([labels[:, None], images], 1))
    asked = torch.full((200, 65), torch.nan)
    asked[:, 0] = torch.arange(200) % 10
    nearest = torch.cdist(machine.inpaint(asked)[:, 1:], images).argmin(1)
    assert (labels[nearest] == asked[:, 0]).float().mean() > 0.85


def test_a_long_chain_keeps_its_label_through_training_and_a_file(tmp_path):
    patterns, y = torch.rand(5, 120) < 0.5, torch.arange(500) % 5
    x = torch.cat([y[:, None], patterns[y] ^ (torch.rand(500, 120) < 0.1)], 1).float()
    machine = tn.models.BornMachine(121, [5, *[2] * 120], 6)
    tn.fit(machine, x, epochs=1, progress=False)
    tn.save(machine, tmp_path / "machine")
    tn.fit(machine := tn.load(tmp_path / "machine"), x, epochs=2, lr=0.01, progress=False)
    assert (machine.tensors[60][0, :, 1:5].abs() == machine.frozen_size).all()
    drawn = machine.inpaint(x[:100], torch.arange(121) == 0)[:, 1:]
    assert torch.equal(torch.cdist(drawn, patterns.float()).argmin(1), y[:100])
