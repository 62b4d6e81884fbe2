"""The sketch of the samples that a model was trained on."""

import json

import pytest
import torch
from torch import nn

from tnlib.provenance import provenance_of
from tnlib.training.leakage import Sketch, Sketcher, overlaps, remember, row_hashes, seen_by


def sketch(*batches) -> Sketch:
    sketcher = Sketcher()
    for x in batches:
        sketcher.add(x)
    return sketcher.sketch()


def test_a_sketch_depends_only_on_the_samples() -> None:
    x = torch.rand(3000, 12)
    shuffled = x[torch.randperm(len(x))]

    assert sketch(*shuffled.split(2)) == sketch(x) == sketch(x.view(-1, 3, 4).double())
    assert sketch(nn.functional.pad(x, (0, 3))) == sketch(x) != sketch(x.flip(1))
    assert sketch([x, x.cfloat()]) == sketch({"a": shuffled, "b": shuffled.cfloat()})


def test_rows_of_round_numbers_have_different_hashes() -> None:
    bits = (torch.arange(2**12)[:, None] >> torch.arange(12)) & 1

    for x in (bits, 2.0 * bits - 1, [bits[:, :6], bits[:, 6:]]):
        assert len(row_hashes(x).unique()) == len(bits)


def test_a_model_remembers_all_its_data_in_a_few_kilobytes() -> None:
    model, first, second = nn.Identity(), torch.rand(20_000, 3), torch.rand(5000, 3)
    assert not overlaps(seen_by(model), sketch(first))

    remember(model, sketch(first[:100]), sketch(first[100:]))
    remember(model, sketch(first))
    assert seen_by(model) == sketch(first)

    remember(model, sketch(second))
    assert overlaps(seen_by(model), sketch(first[:300]))
    assert overlaps(seen_by(model), sketch(second[:300]))
    assert not overlaps(seen_by(model), sketch(torch.rand(5000, 3)))
    assert len(json.dumps(provenance_of(model).seen)) < 6000


def test_data_that_is_partly_seen_or_was_seen_in_copies_is_recognized() -> None:
    x = torch.rand(1000, 5)

    assert overlaps(sketch(x[:550]), sketch(x[500:]))
    assert overlaps(sketch(x, x, x), sketch(x[:20]))


@pytest.mark.parametrize("n_bits", [2, 6, 9, 11, 14, 30])
@pytest.mark.parametrize("p", [0.5, 0.1])
def test_fresh_discrete_data_may_repeat_rows_by_chance(n_bits: int, p: float) -> None:
    for n_seen, n_fresh in [(2000, 200), (200, 2000), (30, 30), (5000, 5000)] * 3:
        x, fresh = (torch.rand(n_seen + n_fresh, n_bits) < p).split([n_seen, n_fresh])

        assert not overlaps(sketch(x), sketch(fresh))
        assert overlaps(sketch(x), sketch(x))
