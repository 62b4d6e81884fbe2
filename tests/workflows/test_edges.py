"""The commands, data sets, estimators and plots."""

import struct
import subprocess
import sys
import urllib.error

import matplotlib
import numpy as np
import pytest
import torch
import torchvision
from matplotlib import pyplot

import tnlib as tn
from tests.contract.cases import MODELS
from tnlib.cli import main

matplotlib.use("agg")


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        assert main(line.split()) == status
        printed = capsys.readouterr()
        assert not status or printed.err.count("\n") == 1
        return printed.err if status else printed.out

    return run


def test_the_demo_reports_each_stage(command):
    rows = {row[0]: row[1:] for row in map(str.split, command("demo").splitlines())}
    assert rows["train"][1] == "20,220"
    assert int(rows["retrain"][1].replace(",", "")) <= 20_220 / 5
    assert int(rows["retrain"][2]) < int(rows["train"][2]) == 64
    assert float(rows["retrain"][0].rstrip("%")) > 93


@pytest.mark.parametrize("family", ["mps", "rpn"])
def test_train_prune_eval_and_info(command, family, digits, tmp_path):
    np.savez_compressed(
        "own.npz",
        X=(digits.train.x.view(-1, 8, 8).numpy() * 255).astype("uint8"),
        y=digits.train.y[:, None] * 1.0,
    )
    assert "training accuracy" in command(
        f"train --data own.npz --model {family} --epochs 3 -q -o big"
    )
    before = (tmp_path / "big").read_bytes()
    assert "--overwrite" in command("prune big --data own.npz --keep 0.8 -o big", 1)
    assert "is the data" in command("prune big --data own.npz --keep 0.8 -o own.npz --overwrite", 1)
    command("prune big --data own.npz --keep 0.8 --retrain --epochs 1 -q -o small")
    assert (tmp_path / "big").read_bytes() == before
    assert float(command("eval small --data digits").split()[1].rstrip("%,")) > 80
    assert "format 1" in command("info big")


def test_errors_take_one_line(command, tmp_path):
    (tmp_path / "text.npz").write_text("x,y")
    np.savez("unnamed.npz", np.ones(3))
    np.savez("objects.npz", x=np.array([{}]), y=np.ones(1))
    assert "cannot read text.npz" in command("train --data text.npz -o out", 1)
    assert "arr_0" in command("train --data unnamed.npz -o out", 1)
    assert "cannot read objects.npz" in command("train --data objects.npz -o out", 1)
    assert "fashion-mnist" in command("train --data minst -o out", 1)
    assert "text.npz" in command("info text.npz", 1)
    assert "nothing" in command("eval nothing --data digits", 1)
    assert not (tmp_path / "out").exists()


@pytest.fixture
def no_training(monkeypatch):
    monkeypatch.setattr(tn, "fit", lambda *args, **options: pytest.fail("training began"))


X, Y = np.random.default_rng(0).random((60, 4)), np.arange(60) % 2


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({"x": X[:0], "y": Y[:0]}, "-o out", "x in d.npz is empty"),
        ({"x": X[:, :0]}, "-o out", "x in d.npz is empty"),
        ({"x_test": X[:0], "y_test": Y[:0]}, "-o out", "x_test in d.npz is empty"),
        ({"x_test": X}, "-o out", "x_test but no y_test"),
        ({"y_val": Y}, "-o out", "y_val but no x_val"),
        ({"x_test": X, "y_test": Y[1:]}, "-o out", "60 samples in x_test, but 59 in y_test"),
        ({"x_test": X[:, 1:], "y_test": Y}, "-o out", "x_test in d.npz has 3 values"),
        ({"x_test": X, "y_test": Y + 1}, "-o out", "from 0 to 1"),
        ({"y": Y * np.nan}, "-o out", "y in d.npz must hold numbers"),
        ({}, "-o out/", "out/ is a folder"),
        ({"y": 25 + 5 * np.arange(60)}, "-o out", "--regression or --classification"),
        ({"y": np.arange(60.0)}, "-o out", "--regression or --classification"),
        ({"y": Y - 1}, "-o out --classification", "labels must run from 0"),
        ({"y": Y / 2}, "-o out --classification", "whole numbers"),
    ],
)
def test_bad_data_is_refused_before_training(
    command, no_training, tmp_path, arrays, options, message
):
    np.savez("d.npz", **{"x": X, "y": Y} | arrays)
    assert message in command(f"train --data d.npz {options}", 1)
    assert not (tmp_path / "out").exists()


def test_the_commands_keep_to_the_task_that_was_trained(command):
    np.savez("d.npz", x=X, y=Y)
    printed = command("train --data d.npz --regression --bond-dim 3 --epochs 1 -q -o big")
    printed += command("prune big --data d.npz --keep 0.8 -o small")
    printed += command("eval small --data d.npz")
    error = tn.load("small")(torch.tensor(X).float())[:, 0].detach().numpy() - Y
    assert "accuracy" not in printed
    assert printed.endswith(f"loss {np.mean(error**2):.4g} on 60 training samples\n")

    np.savez("d.npz", x=X, y=3 + 5 * Y)
    command("train --data d.npz --classification --bond-dim 3 --epochs 1 -q -o classes")
    assert tn.load("classes").out_dim == 9


def test_the_prune_command_keeps_a_floor_only_on_unseen_data(command):
    np.savez("d.npz", x=X[:40], y=Y[:40])
    np.savez("more.npz", x=X[:40], y=Y[:40], x_val=X[40:], y_val=Y[40:])
    command("train --data d.npz --bond-dim 3 --epochs 1 -q -o all")
    command("train --data d.npz --bond-dim 3 --epochs 1 --validation 0.2 -q -o most")
    assert "--validation" in command("prune all --data d.npz --max-drop 0.1 -o a", 1)
    assert "validation accuracy" in command("prune all --data more.npz --max-drop 0.1 -o a")
    assert "validation accuracy" in command("prune most --data d.npz --max-drop 0.1 -o b")


def test_mnist_is_read_from_its_files_and_a_failed_download_says_where_they_go(
    tmp_path, monkeypatch
):
    def offline(*args, **options):
        raise urllib.error.URLError("offline")

    monkeypatch.setattr(torchvision.datasets.mnist, "download_and_extract_archive", offline)
    with pytest.raises(OSError, match=r"MNIST.raw: train-images-idx3-ubyte, "):
        tn.datasets.load("mnist", tmp_path)
    for part in ("train", "t10k"):
        folder = tmp_path / "MNIST" / "raw"
        (folder / f"{part}-images-idx3-ubyte").write_bytes(
            struct.pack(">4i", 2051, 2, 28, 28) + b"\xff" * 1568
        )
        (folder / f"{part}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2i", 2049, 2) + b"\x03\x07"
        )
    x, y = tn.datasets.load("mnist", tmp_path).test
    assert torch.equal(x, torch.ones(2, 784))
    assert (y.tolist(), y.dtype) == ([3, 7], torch.int64)


def test_charts_show_the_numbers_they_are_given(trained, digits):
    results = [tn.prune(trained, digits.train, keep=keep) for keep in (0.6, 0.3)]
    ax = tn.plots.accuracy_vs_size({r"_costs $\oops$": results})
    ax.figure.canvas.draw()
    assert ax.get_ylabel() == "training accuracy (%)"
    assert ax.lines[0].get_xydata().tolist() == [
        [it.parameters, 100 * it.accuracy] for it in results[::-1]
    ]
    assert tn.plots.bond_sizes(results[1].model, (8, 8)).images[0].get_array().max() == max(
        results[1].ranks
    )
    assert (
        tn.plots.bond_sizes(results[1].model).patches[0].get_data().values.tolist()
        == results[1].ranks
    )
    assert len(tn.plots.spectra(trained).lines) == len(tn.plots.spectra(results[0]).lines) == 5
    fresh = tn.baselines.mlp([64, 10])
    history = tn.fit(fresh, digits.train, epochs=2, validation=0.2, progress=False)
    assert (
        tn.plots.training_curves(history, "loss").lines[1].get_ydata().tolist() == history.val_loss
    )
    pyplot.close("all")


def test_only_drawing_needs_the_plots_extra():
    program = (
        "import sys; sys.modules['networkx'] = sys.modules['matplotlib'] = None\n"
        "from tnlib import *\n"
        "draw(models.MPS(3, 2, 2))"
    )
    errors = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert "ImportError: plots need networkx" in errors


def test_a_long_chain_is_drawn_in_short():
    texts = [text.get_text() for text in tn.draw(tn.models.MPSLayer(785, 3, 10, 10)).texts]
    assert texts.count("⋯\n389 more") == 2
    assert {"left", "0", "392", "784"} < set(texts)
    pyplot.close("all")


@pytest.mark.parametrize(
    "name", ["MPSLayer-ring", "MPO", "MPOLinear", "Tree", "UPEPS", "hand-wired"]
)
def test_every_kind_of_network_is_drawn_and_printed(name):
    model = MODELS[name].build()
    assert len(tn.draw(model).collections) >= min(len(model.leaf_nodes), 6)
    assert len(repr(model).splitlines()) < 6
    pyplot.close("all")


def test_a_drawing_follows_the_networks_shape():
    def places(network):
        return {it.get_text(): it.get_position() for it in tn.draw(network).texts}

    core = places(tn.randn((4, 3, 5), axes_names=("right", "input", "left")))
    assert core["left\n5"][0] < core["input\n3"][0] < core["right\n4"][0]
    assert core["input\n3"][1] < core["left\n5"][1]
    tree = places(MODELS["Tree"].build())
    assert len({tree[f"0,{i}"][1] for i in range(4)}) == 1
    assert tree["0,0"][1] < tree["1,0"][1] < tree["2,0"][1] < tree["output\n4"][1]
    grid = places(tn.models.PEPS(3, 4, 2, 2, boundary=("pbc", "pbc")))
    assert grid["2,3"] == (grid["0,3"][0], grid["2,0"][1])
    assert grid["0,0"][0] < grid["0,3"][0]
    pyplot.close("all")
