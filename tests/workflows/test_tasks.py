"""What targets and integer inputs mean never depends on their neighbours."""

import copy
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import tnlib as tn
from tests.helpers import assert_near, assert_unchanged, snapshot
from tnlib.embeddings import Basis, Unit
from tnlib.models import BornMachine, MPSLayer
from tnlib.provenance import provenance_of

fit = partial(tn.fit, epochs=1, progress=False)


def loader(*tensors, size=8):
    return DataLoader(TensorDataset(*tensors), size)


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


@pytest.fixture
def counts():
    """Sorted, so that the first 300 are all 0 or 1."""
    return torch.rand(320, 4), torch.cat([torch.arange(300) // 150, torch.arange(20)])


def squared_error(model, x, y):
    return pytest.approx((model(x).double().flatten() - y).square().mean().item(), 1e-5)


@pytest.mark.parametrize(
    "form", [lambda *pair: pair, loader, lambda *pair: Stream(list(zip(*pair, strict=True)))]
)
def test_the_task_is_settled_over_all_targets_and_stays(form, counts, tmp_path):
    (x, y), model = counts, nn.Linear(4, 1)
    assert not fit(model, form(x, y)).accuracy
    tn.save(model, tmp_path / "model")
    for same in (model, copy.deepcopy(model), nn.Sequential(model), tn.load(tmp_path / "model")):
        result = tn.evaluate(same, form(x[:300], y[:300]))
        assert (result.loss, result.accuracy) == (squared_error(model, x[:300], y[:300]), None)


def test_a_given_task_wins_and_every_batch_is_checked(counts):
    (x, y), model = counts, nn.Linear(4, 1)
    bits = x[:300], y[:300]
    assert fit(model, bits).accuracy
    expected = functional.binary_cross_entropy_with_logits(model(bits[0])[:, 0], bits[1].float())
    assert tn.evaluate(model, (bits[0], bits[1].float())).loss == pytest.approx(expected.item())
    assert tn.evaluate(model, bits, task="regression").loss == squared_error(model, *bits)
    for data in ((x, y), loader(x, y)):
        with pytest.raises(ValueError, match=r"0 or 1.*task='regression'"):
            tn.evaluate(model, data)
    with pytest.raises(ValueError, match="task must be one of"):
        fit(model, bits, task="binary")
    assert not fit(model, bits, task="regression").accuracy
    assert provenance_of(model).task == "regression"


def test_labels_are_checked_before_they_reach_the_device():
    y = torch.arange(40) % 3
    y[-1] = 3
    source = tn.training.data.as_source(
        loader(torch.rand(40, 4), y), nn.Linear(4, 3, device="meta")
    )
    with pytest.raises(ValueError, match="from 0 to 2"):
        list(source.batches(8, check=tn.training.tasks.Task("classification", (3,)).check))


def test_one_hot_rows_count_only_if_all_rows_are():
    x, y = torch.rand(300, 4), functional.one_hot(torch.arange(300) % 3).float()
    assert tn.evaluate(nn.Linear(4, 3), loader(x, y)).accuracy is not None
    y[-1] = 0.5
    assert tn.evaluate(nn.Linear(4, 3), loader(x, y)).accuracy is None


def test_a_new_head_or_container_does_not_inherit_the_task(counts):
    (x, y), model = counts, nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    fit(model, (x, y))
    assert provenance_of(torch.compile(model)).task == "regression"
    assert provenance_of(nn.Sequential(model, nn.Linear(1, 1))).task is None
    model[1] = nn.Linear(4, 1)
    assert fit(model, (x[:300], y[:300])).accuracy


@pytest.mark.parametrize(
    "loss",
    [
        nn.MSELoss(),
        lambda output, y: (output - y).square().mean(),
        lambda output, y: (output[:, 0] - y).square().mean(),
        lambda output, y: functional.mse_loss(output.squeeze(), y),
    ],
)
def test_a_loss_of_ones_own_pairs_each_output_with_its_target(loss, counts):
    default = nn.Linear(4, 1)
    own = copy.deepcopy(default)
    fit(default, counts, seed=0)
    fit(own, counts, seed=0, loss=loss)
    assert_near(own.weight, default.weight, 1e-5)
    assert provenance_of(own).task == "regression"


@pytest.mark.parametrize(
    "loss",
    [
        lambda output, y: ((output[:, 0] - y) / y).abs().mean(),
        lambda output, y: functional.cross_entropy(torch.cat([output, -output], 1), y),
    ],
)
def test_a_loss_that_needs_targets_as_they_were_given_gets_them(loss):
    model, x, y = nn.Linear(4, 1), torch.rand(9, 4), torch.ones(9, dtype=torch.int64)
    y[0] = 0 if loss(model(x), y * 0).isfinite() else 5
    assert tn.evaluate(model, (x, y), loss=loss).loss == pytest.approx(loss(model(x), y).item())


@pytest.mark.parametrize("batch_size", [1, 7, 1024])
def test_the_evaluated_loss_does_not_depend_on_the_batch_size(batch_size):
    model, x, y = nn.Linear(4, 3), torch.rand(50, 4), torch.arange(50) // 20
    y[:9] = -100
    weight = torch.tensor([1.0, 3, 20])
    for loss in (partial(functional.cross_entropy, weight=weight), nn.CrossEntropyLoss(weight)):
        result = tn.evaluate(model, (x, y), loss=loss, batch_size=batch_size)
        assert result.loss == pytest.approx(loss(model(x), y).item())
    assert result.accuracy == pytest.approx((model(x).argmax(1) == y)[9:].double().mean().item())


@pytest.mark.parametrize("batch_size", [1, 7])
def test_a_weighted_loss_is_exact_on_more_outputs_than_are_held(batch_size, monkeypatch):
    monkeypatch.setattr("tnlib.training.evaluation._MOST_OUTPUTS", 40)
    model, x, y = nn.Linear(4, 3), torch.rand(50, 4), torch.arange(50) // 20
    weight, ignoring = torch.tensor([1.0, 3, 20]), y.where(torch.arange(50) > 15, -100)
    for loss, labels in (
        (nn.CrossEntropyLoss(weight, label_smoothing=0.1), ignoring),
        (lambda output, y: 2 * functional.nll_loss(output.log_softmax(1), y, weight), ignoring),
        (nn.MultiMarginLoss(weight=weight), y),
    ):
        result = tn.evaluate(model, (x, labels), loss=loss, batch_size=batch_size)
        assert result.loss == pytest.approx(loss(model(x), labels).item(), 1e-5)

    def by_hand(output, y):
        return functional.cross_entropy(output, y, weight, reduction="sum") / weight[y].sum()

    assert tn.evaluate(model, (x, y), loss=by_hand).loss == pytest.approx(
        by_hand(model(x), y).item()
    )
    with pytest.raises(ValueError, match="no mean over the samples"):
        tn.evaluate(
            model,
            (x, y),
            loss=lambda output, y: (
                -(output.log_softmax(1) * weight)[range(len(y)), y].sum() / weight[y].sum()
            ),
            batch_size=batch_size,
        )


def test_a_weighted_loss_is_exact_across_lengths():
    model, loss = (
        nn.Conv1d(2, 3, 1),
        nn.CrossEntropyLoss(torch.tensor([1.0, 3, 20]), ignore_index=0),
    )
    batches = [(torch.rand(5, 2, n), torch.randint(3, (5, n))) for n in (4, 9, 4, 20)]
    outputs = torch.cat([model(x).transpose(1, 2).flatten(0, 1) for x, _ in batches])
    expected = loss(outputs, torch.cat([y.flatten() for _, y in batches])).item()
    assert tn.evaluate(model, DataLoader(batches, None), loss=loss).loss == pytest.approx(expected)


def test_a_probability_is_not_taken_for_a_logit():
    model, x = nn.Sequential(nn.Linear(4, 1), nn.Sigmoid()), torch.randn(60, 4)
    y = (model(x)[:, 0] > 0.5).long()
    expected = pytest.approx(functional.binary_cross_entropy(model(x)[:, 0], y.float()).item())
    for result in (
        tn.evaluate(model, (x, y)),
        tn.evaluate(Wrapper(model), (x, y), loss=nn.BCELoss(), task="classification"),
    ):
        assert (result.loss, result.accuracy) == (expected, 1)


def test_transposed_targets_are_not_reshaped():
    with pytest.raises(tn.ShapeError, match=r"\(3, 5\).*\(5, 3\)"):
        tn.evaluate(nn.Conv1d(2, 3, 1), (torch.rand(9, 2, 5), torch.rand(9, 5, 3)))


def test_a_loss_for_each_sample_is_refused(counts):
    with pytest.raises(tn.ShapeError, match="mean over the batch"):
        tn.evaluate(nn.Linear(4, 1), counts, loss=nn.MSELoss(reduction="none"))


def test_half_precision_does_not_round_targets():
    model, x, y = nn.Linear(4, 1).bfloat16(), torch.rand(9, 4).bfloat16(), 1001 + torch.zeros(9)
    assert tn.evaluate(model, (x, y)).loss == squared_error(model, x, y)


@pytest.mark.parametrize(
    "wrap",
    [lambda it: it, nn.Sequential, Wrapper, lambda it: nn.Sequential(nn.Flatten(), nn.ReLU(), it)],
)
def test_category_codes_are_never_scaled(wrap):
    x, y = torch.randint(4, (20, 5), dtype=torch.uint8), torch.randint(2, (20,))
    model = MPSLayer(6, None, 2, 2, embedding=Basis(4), std=0.3)
    expected = functional.cross_entropy(model(x.long()), y).item()
    for codes in (x, x.long()):
        assert tn.evaluate(wrap(model), (codes, y)).loss == pytest.approx(expected, 1e-5)
    x[-1, 0] = 200
    with pytest.raises(ValueError, match=r"\b3\b"):
        tn.evaluate(wrap(model), loader(x, y))


def test_a_born_machine_takes_only_codes_however_it_is_wrapped():
    model, x = BornMachine(5, 2, 2), torch.randint(2, (20, 5), dtype=torch.uint8)
    for codes in (x, x.float(), x.bool()):
        loss = tn.evaluate(nn.Sequential(model), codes).loss
        assert loss == pytest.approx(-model(x).mean().item())
    for grey in (x * 255, x / 2):
        with pytest.raises(ValueError, match="binarize"):
            tn.evaluate(model, grey)


def test_uint8_means_pixels_in_every_batch_or_is_refused():
    model, x, y = nn.Linear(4, 1), torch.ones(24, 4, dtype=torch.uint8), torch.rand(24)
    for dark in (x, x * 9):
        with pytest.raises(ValueError, match=r"x / 255.*x\.float\(\)"):
            tn.evaluate(model, loader(dark, y))
    x[-1] = 255
    with pytest.warns(UserWarning, match=r"x / 255.*x\.float\(\)") as caught:
        assert tn.evaluate(model, loader(x, y)).loss == squared_error(model, x / 255, y)
    assert len(caught) == 1


def test_how_fit_read_integers_stays_with_the_model():
    x, y = torch.randint(256, (24, 2, 2), dtype=torch.uint8), torch.rand(24)
    of_pixels, of_counts = (nn.Sequential(nn.Flatten(), nn.Linear(4, 1)) for _ in range(2))
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # Neither images nor a bounded embedding leave a doubt.
        fit(of_pixels, (x, y))
        tn.evaluate(MPSLayer(5, None, 1, 2, embedding=Unit(2)), (x.flatten(1), y))
    history = fit(of_counts, (x[:12].long(), y[:12]), validation=(x[12:], y[12:]))
    assert history.val_loss == [squared_error(of_counts, x[12:].float(), y[12:])]
    dark = x // 100
    assert tn.evaluate(of_pixels, (dark, y)).loss == squared_error(of_pixels, dark / 255, y)
    assert tn.evaluate(of_counts, (x, y)).loss == squared_error(of_counts, x.float(), y)
    with pytest.raises(ValueError, match="takes uint8 pixels"):
        tn.evaluate(of_pixels, (x.long(), y))


class Difference(nn.Linear):
    def forward(self, x):
        first, second = x.values() if isinstance(x, dict) else x
        return super().forward(first - second)


class TwoArguments(nn.Linear):
    def forward(self, first, second):
        return super().forward(first - second)


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        (Difference, lambda a, b, y: ([a, b], y)),
        (Difference, lambda a, b, y: ({"a": a, "b": b.numpy()}, y)),
        (
            Difference,
            lambda a, b, y: DataLoader(list(zip(zip(a, b, strict=True), y, strict=True)), 2),
        ),
        (TwoArguments, lambda a, b, y: ((a, b), y)),
        (TwoArguments, lambda a, b, y: loader(a, b, y)),
    ],
)
def test_several_inputs_of_one_shape(kind, form):
    model, (a, b), y = kind(4, 2), torch.rand(2, 10, 4), torch.randint(2, (10,))
    fit(model, form(a, b, y), validation=0.2)
    expected = functional.cross_entropy(functional.linear(a - b, model.weight, model.bias), y)
    assert tn.evaluate(model, form(a, b, y)).loss == pytest.approx(expected.item())


def test_a_list_of_samples_is_one_input_unless_that_is_in_doubt():
    model, x, y = nn.Linear(4, 1), torch.rand(9, 4), torch.rand(9)
    assert tn.evaluate(model, (list(x), y)).loss == squared_error(model, x, y)
    with pytest.raises(ValueError, match="samples or inputs"):
        tn.evaluate(model, (list(x[:4]), y[:4]))


def test_a_stream_trains_like_its_batches_and_must_be_repeatable():
    x, y = torch.rand(21, 4), torch.randint(2, (21,))
    model = nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2))
    other, samples = copy.deepcopy(model), list(zip(x, y, strict=True))
    fit(model, Stream(samples), batch_size=10)
    fit(other, DataLoader([(x[:10], y[:10]), (x[10:], y[10:])], None))
    assert_unchanged(model, snapshot(other))
    with pytest.raises(ValueError, match="only once"):
        fit(model, Stream(iter(samples)))


@pytest.mark.parametrize("loss", [None, nn.CrossEntropyLoss()])
def test_batches_may_be_padded_to_different_lengths(loss):
    model = nn.EmbeddingBag(9, 2)
    batches = [(torch.randint(9, (n, 3 + n % 2)), torch.randint(2, (n,))) for n in (1, 4, 5)]
    data = DataLoader(Stream(batches), None)
    fit(model, data, loss=loss)
    total = sum(functional.cross_entropy(model(x), y, reduction="sum") for x, y in batches)
    assert tn.evaluate(model, data, loss=loss).loss == pytest.approx(total.item() / 10)
