import copy
import math
from itertools import cycle

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

import tnlib as tn
from tests.helpers import assert_near, assert_unchanged, snapshot
from tnlib.embeddings import Poly, Unit
from tnlib.models import MPS, MPSLayer

QUIET = {"progress": False}
pytestmark = pytest.mark.filterwarnings("ignore:x is uint8")


def small_layer(out_dim=3, **options):
    return MPSLayer(17, out_dim=out_dim, bond_dim=3, **{"embedding": Poly(2), **options})


@pytest.fixture
def pixels():
    return torch.randint(256, (50, 16), dtype=torch.uint8), torch.randint(3, (50,))


def test_defaults_learn_the_digits(trained, digits):
    assert tn.evaluate(trained, digits.test).accuracy > 0.93


@pytest.mark.parametrize(
    "build",
    [
        lambda: tn.rpn.taylor_network([64, 32, 10]),
        lambda: tn.baselines.mlp([64, 32, 10]),
        lambda: tn.models.Tree(
            [16, 4, 1], [[2] * 4 + [5], [5] * 5, [5] * 4 + [10]], embedding=Poly(1)
        ),
        lambda: tn.rpn.RPNHead(
            64, 10, tn.rpn.TaylorExpansion(3), tn.rpn.TensorTrainReconciliation()
        ),
    ],
)
def test_the_same_call_trains_other_families(build, digits, device):
    model = build()
    history = tn.fit(model, digits.train, epochs=5, device=device, **QUIET)
    assert len(history) == len(history.accuracy) == len(history.seconds) == 5
    assert tn.evaluate(model, digits.test).accuracy > 0.8


@pytest.mark.parametrize("dim", [2, 3])
def test_the_default_start_adapts_to_input_that_is_already_embedded(dim, digits):
    model = MPSLayer(65, dim, 10, 6)
    data = (tn.embeddings.unit(digits.train.x, dim), digits.train.y)
    assert tn.fit(model, data, epochs=4, **QUIET).accuracy[-1] > 0.8
    fresh, before = MPSLayer(65, dim, 10, 6), snapshot(model)
    fresh.load_state_dict(before)
    assert torch.equal(fresh(data[0][:5]), model(data[0][:5]))
    fresh.adapt_to(data[0])
    assert_unchanged(fresh, before)


def test_a_module_of_ones_own_gives_hints(pixels):
    class Hinting(nn.Linear):
        suggested_lr, suggested_batch_size, n_samples_to_adapt = 0.5, 10, 7

        def adapt_to(self, x):
            sizes.append(len(x))

        def suggested_loss(self, output, y):
            sizes.append(len(output))
            return output.square().mean()

    sizes = []
    history = tn.fit(Hinting(16, 3), pixels[0], epochs=1, scheduler="constant", **QUIET)
    assert (history.lr, sizes) == ([0.5], [7] + [10] * 5)
    model = nn.Linear(16, 3)
    model.suggested_weight_decay, before = 10.0, model.weight.norm().item()
    tn.fit(model, pixels, epochs=20, **QUIET)
    assert model.weight.norm() < 0.6 * before


def read_only(array):
    array.flags.writeable = False
    return array


FORMS = {
    "numpy float64": lambda x, y: ((x / 255).double().numpy(), y.numpy().astype("int32")),
    "uint8 images": lambda x, y: (x.view(-1, 1, 4, 4), y.to(torch.uint8)),
    "uint8 numpy": lambda x, y: (
        read_only(x.numpy().reshape(-1, 4, 4)),
        y.numpy().astype("uint16"),
    ),
    "reversed strides": lambda x, y: ((x / 255).flip(1).numpy()[:, ::-1], y),
    "column-major": lambda x, y: ((x / 255).T.contiguous().T, y[:, None]),
    "big-endian": lambda x, y: ((x / 255).numpy().astype(">f4"), y.double()),
    "lists": lambda x, y: [(x / 255).tolist(), y.tolist()],
    "one-hot": lambda x, y: (x, nn.functional.one_hot(y).float()),
    "TensorDataset": TensorDataset,
    "Dataset": lambda x, y: Subset(TensorDataset(x, y), range(len(x))),
}


@pytest.mark.parametrize("form", FORMS)
def test_data_in_any_form_gives_the_same_model(form, pixels):
    (x, y), clean = pixels, small_layer()
    other = clean.copy()
    tn.fit(clean, (x / 255, y), epochs=1, seed=1, **QUIET)
    tn.fit(other, FORMS[form](x, y), epochs=1, seed=1, **QUIET)
    assert torch.equal(other.weights_0, clean.weights_0)


def test_loaders_work_and_the_loss_weights_a_short_last_batch(pixels):
    class Stream(IterableDataset):
        def __iter__(self):
            return zip(*pixels, strict=True)

    model, loader = small_layer(std=0.1), DataLoader(TensorDataset(*pixels), 16, shuffle=True)
    expected = nn.functional.cross_entropy(model(pixels[0] / 255), pixels[1]).item()
    for data in (loader, Stream(), pixels):
        assert tn.evaluate(model, data, batch_size=7).loss == pytest.approx(expected, 1e-5)
    for data in (loader, Stream()):
        losses = tn.fit(model.copy(), data, epochs=4, **QUIET).loss
        assert losses[-1] < losses[0]
    assert len(tn.fit(model, loader, epochs=1, validation=0.2, **QUIET).val_loss) == 1


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, y: (x, y * 2), "0 to 2.*0 to 4"),
        (lambda x, y: (x, y - 1), "from -1"),
        (lambda x, y: (x, y + 0.5), "integers"),
        (lambda x, y: (x, y[1:]), "50 samples.*49"),
        (lambda x, y: (x, np.array(["a"] * 50)), "must be numbers"),
        (lambda x, y: (x * 255, y), r"Unit.*\[0.0, 1.0\]"),
        (lambda x, y: (x.index_fill(0, torch.tensor(7), math.nan), y), "NaN.*sample 7"),
        (lambda x, y: (x[:, :9], y), r"expected input of shape \(batch, 16\)"),
        (lambda x, y: (x[:0], y[:0]), "no samples"),
        (lambda x, y: x, "no targets"),
    ],
)
def test_bad_data_is_refused_before_anything_changes(spoil, message, pixels):
    model = small_layer(embedding=Unit(3))
    before = snapshot(model)
    with pytest.raises((ValueError, TypeError), match=message):
        tn.fit(model, spoil(pixels[0] / 255, pixels[1]), **QUIET)
    assert_unchanged(model, before)


@pytest.mark.parametrize(
    ("options", "scale", "message"),
    [
        ({"init_method": "randn"}, 1, "NaN or infinite.*initialization"),
        ({"init_method": "randn_eye", "embedding": Unit(3)}, 1, "all zero.*initialization"),
        ({"std": 1e-3}, 255, "scale them"),
    ],
)
def test_useless_outputs_stop_training_and_name_the_likely_cause(options, scale, message):
    model = MPSLayer(401, 3, 3, 4, **{"embedding": Poly(2), **options})
    before = snapshot(model)
    with pytest.raises(tn.TrainingError, match=message):
        tn.fit(model, (torch.rand(32, 400) * scale, torch.randint(3, (32,))), **QUIET)
    assert_unchanged(model, before)


def test_regression_and_binary_labels():
    x = torch.rand(400, 16)
    history = tn.fit(small_layer(1), (x, x[:, 0] * x[:, 9]), **QUIET)
    assert history.loss[-1] < 2e-3
    assert not history.accuracy
    assert tn.fit(small_layer(1), (x, x[:, 3] > 0.5), **QUIET).accuracy[-1] > 0.9


def test_a_given_recipe_is_followed_exactly(pixels):
    x, y, model = pixels[0] / 255, pixels[1], nn.Linear(16, 3)
    by_hand = copy.deepcopy(model)
    optimizers = [torch.optim.SGD(it.parameters(), 5.0) for it in (model, by_hand)]
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(it, 0.5) for it in optimizers]
    given = {"optimizer": optimizers[0], "scheduler": schedulers[0], "loss": nn.MultiMarginLoss()}
    history = tn.fit(model, (x, y), epochs=3, batch_size=50, **given, **QUIET)
    for _ in range(3):
        optimizers[1].zero_grad()
        given["loss"](by_hand(x), y).backward()
        optimizers[1].step(), schedulers[1].step()
    assert history.lr == [5, 2.5, 1.25]
    assert_near(model.weight, by_hand.weight, 1e-5)
    with pytest.raises(ValueError, match="none of this model's"):
        tn.fit(model, (x, y), optimizer=optimizers[1])


def test_early_stopping_ends_with_the_best_weights(pixels):
    model, held_out = small_layer(), (pixels[0] // 2 * 2, (pixels[1] + 1) % 3)
    history = tn.fit(model, pixels, epochs=60, validation=held_out, patience=2, **QUIET)
    assert history.stopped_early
    assert len(history) == history.best_epoch + 3
    assert tn.evaluate(model, held_out).loss == pytest.approx(history.val_loss[history.best_epoch])


@pytest.mark.parametrize(
    "recipe",
    [
        {},
        {
            "optimizer": torch.optim.Adam,
            "scheduler": lambda it: torch.optim.lr_scheduler.MultiStepLR(it, [1, 3]),
        },
    ],
)
def test_ctrl_c_then_resuming_gives_exactly_the_unbroken_run(recipe, pixels, tmp_path):
    def run(path, interrupt_at=None, **options):
        torch.manual_seed(1)
        model, calls = nn.Sequential(nn.Dropout(0.2), small_layer()), []

        def augment(x):
            calls.append(None)
            if len(calls) == interrupt_at:
                raise KeyboardInterrupt
            return tn.RandomWarp((4, 4))(x)

        given = {"validation": 0.2, "augment": augment, "checkpoint": tmp_path / path}
        return model, tn.fit(model, pixels, epochs=4, **given, **recipe, **options, **QUIET)

    whole, expected = run("whole")
    with pytest.raises(KeyboardInterrupt):
        run("broken", interrupt_at=8)
    assert tn.load(tmp_path / "broken")(pixels[0] / 255).isfinite().all()
    with pytest.raises(FileExistsError, match="resume=True"):
        run("broken")
    with pytest.raises(ValueError, match="batch size"):
        run("broken", resume=True, batch_size=5)
    resumed, history = run("broken", resume=True)
    assert_unchanged(resumed, snapshot(whole))
    assert (history.loss, history.val_loss, history.lr) == (
        expected.loss,
        expected.val_loss,
        expected.lr,
    )


def test_modes_are_restored_and_a_lone_last_sample_does_not_break_batch_norm(pixels):
    model = nn.Sequential(nn.Linear(16, 3), nn.BatchNorm1d(3)).eval()
    tn.fit(model, pixels, epochs=1, batch_size=7, **QUIET)
    assert not model[1].training
    assert model[1].num_batches_tracked == 7


def test_sweeps_recover_a_planted_state_and_its_bonds():
    options = {"embedding": Unit(2), "dtype": torch.float64}
    planted = MPS(8, 2, 3, init_method="unit", **options)
    model = MPS(8, 2, 1, init_method="rand", **options)
    x, unseen = torch.rand(2, 1500, 8, dtype=torch.float64)
    tn.fit_sweeps(model, (x, planted(x)), sweeps=5, max_bond=8, steps=10, **QUIET)
    assert model.bond_dim == [2, 3, 3, 3, 3, 3, 2]
    assert_near(model(unseen), planted(unseen), 1e-4)


@pytest.mark.parametrize("scales", [[1e-30], [1e-4], [1e4], [1e30], [1e30] * 4 + [1e-30] * 4])
def test_sweeps_learn_from_cores_of_any_scale(scales):
    model, x = MPSLayer(8, None, 1, 2, embedding=Poly(1)), torch.rand(300, 7)
    model.set_flat_cores([a * b for a, b in zip(model.flat_cores(), cycle(scales))])
    history = tn.fit_sweeps(model, (x, x[:, 0] * x[:, 5] + x[:, 2]), steps=5, **QUIET)
    assert history.loss[-1] < 1e-4


def test_sweeps_go_on_from_large_outputs_that_fit():
    model, x = MPS(6, 2, 2, init_method="rand", embedding=Unit(2)), torch.rand(300, 6)
    model.set_flat_cores([core * 30 for core in model.flat_cores()])
    y = model(x).detach()
    tn.fit_sweeps(model, (x, y), sweeps=1, steps=1, cutoff=1e-6, **QUIET)
    assert_near(model(x), y, 1e-4)


@pytest.mark.parametrize("position", [0, 20, 64])
def test_sweeps_learn_the_digits_from_bond_one(position, digits):
    model = MPSLayer(65, None, 10, 1, position, embedding=Poly(1))
    history = tn.fit_sweeps(
        model, digits.train, sweeps=1, max_bond=10, validation=digits.test, **QUIET
    )
    assert (model.out_position, max(model.bond_dim)) == (position, 10)
    assert history.val_accuracy[-1] > 0.8


def test_the_dualized_baseline_learns(digits):
    model, base = tn.baselines.dualized_mlp([64, 64, 10]), tn.baselines
    tn.fit(
        model,
        digits.train,
        epochs=3,
        batch_size=128,
        loss=base.square_error,
        optimizer=base.DualizedSGD,
        **QUIET,
    )
    assert tn.evaluate(model, digits.test).accuracy > 0.85
    assert sum(parameter.numel() for parameter in base.cnn().parameters()) == 21_840


def test_a_device_that_is_listed_but_fails_is_passed_over(monkeypatch, pixels):
    if tn.best_device().type != "cpu":
        pytest.skip("this machine has a working accelerator")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert tn.best_device().type == "cpu"
    with pytest.raises(ValueError, match="'cuda' is not usable"):
        tn.fit(small_layer(), pixels, device="cuda")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize(
    "build",
    [
        lambda: MPSLayer(65, None, 10, 8, embedding=Poly(2)),
        lambda: tn.rpn.taylor_network([64, 32, 10]),
    ],
)
def test_a_captured_step_trains_like_an_ordinary_one(build, digits, monkeypatch):
    model, replays, replay = build().cuda(), [], torch.cuda.CUDAGraph.replay
    other = copy.deepcopy(model)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    captured = tn.fit(model, digits.train, epochs=2, lr=1e-4, seed=0, **QUIET)
    assert captured.loss == pytest.approx(
        tn.fit(other, digits.train, epochs=2, lr=1e-4, seed=0, cuda_graph=False, **QUIET).loss, 0.02
    )
    assert len(replays) > 50


def test_sweeps_hold_out_a_share(digits):
    model = tn.models.MPSLayer(65, out_dim=10, bond_dim=1, embedding=tn.embeddings.AddOnes())
    history = tn.fit_sweeps(
        model, digits.test, sweeps=1, max_bond=6, validation=0.25, progress=False
    )
    assert 0.4 < history.val_accuracy[0] < history.accuracy[0]
