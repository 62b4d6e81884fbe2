"""Ties, hooks, masks, weight norms and compilation, through files and pruning."""

import os
import stat
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import tnlib as tn
from tests.helpers import ROOT, assert_near, assert_unchanged, snapshot
from tnlib import checkpoint
from tnlib.checkpoint import attachments, files
from tnlib.embeddings import Fourier, Poly
from tnlib.models import MPS, MPSLayer
from tnlib.provenance import provenance_of, update_provenance
from tnlib.training.leakage import seen_by

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning")
compiled = partial(torch.compile, backend="eager")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def layer(bond_dim=4, embedding=None, **options):
    return MPSLayer(7, None, 4, bond_dim, embedding=embedding or Poly(2), std=0.2, **options)


def network(activation=nn.Tanh):
    return nn.Sequential(layer(), nn.Linear(4, 4), activation(), nn.Linear(4, 4), nn.Linear(4, 4))


def triple(module, inputs, output):
    return 3 * output


class Squared(nn.Module):
    def forward(self, weight):
        return weight.square()


def tie(model):
    model[3].weight = model[1].weight
    model[3].weight.requires_grad_(False)


def wrap(model):
    model[0], model[4] = compiled(model[0]), compiled(model[4])


def hook_a_wrapper(model):
    model[1] = compiled(model[1])
    model[1].register_forward_hook(triple)


HELD = {
    "tie": tie,
    "frozen": lambda model: model[0].requires_grad_(False),
    "mask": lambda model: prune.l1_unstructured(model[1], "weight", 0.5),
    "weight_norm": lambda model: parametrizations.weight_norm(model[1], dim=1),
    "weight_norm_hook": lambda model: nn.utils.weight_norm(model[1], dim=None),
    "compiled": wrap,
    "mask on cores": lambda model: prune.l1_unstructured(model[0], "weights_0", 0.1),
}
NOT_HELD = {
    "hook": lambda model: model[4].register_forward_hook(triple),
    "hook on a network": lambda model: model[0].register_forward_hook(triple),
    "hook on a wrapper": hook_a_wrapper,
    "pre-hook": lambda model: model[4].register_forward_pre_hook(lambda _, x: (x[0] + 1,)),
    "own forward": lambda model: setattr(model[2], "forward", torch.sin),
    "orthogonal": lambda model: parametrizations.orthogonal(model[1]),
    "spectral_norm": lambda model: parametrizations.spectral_norm(model[1]),
    "spectral_norm_hook": lambda model: nn.utils.spectral_norm(model[1]),
    "own": lambda model: parametrize.register_parametrization(model[1], "weight", Squared()),
}


def changed(name):
    model = network()
    (HELD | NOT_HELD)[name](model)
    return model.eval()


def outputs(model):
    with torch.compiler.set_stance("force_eager"):
        return model(torch.linspace(0, 1, 30).view(5, 6))


def assert_alike(model, original, tolerance=1e-6):
    assert_near(outputs(model), outputs(original), tolerance)
    assert attachments.ties(model) == attachments.ties(original)
    assert attachments.reparametrizations(model) == attachments.reparametrizations(original)
    for position in range(4):
        flags = [[p.requires_grad for p in it[position].parameters()] for it in (model, original)]
        assert flags[0] == flags[1]


@pytest.mark.parametrize("name", HELD)
def test_a_file_holds_what_torch_itself_attaches(name, path):
    model = changed(name)
    tn.save(model, path)

    for into in (None, network(), changed(name), compiled(network())):
        loaded = attachments.uncompiled(tn.load(path, into=into))
        assert torch.equal(loaded[1].weight, model[1].weight)
        assert_alike(loaded, model)
    assert files.read(path)[0]["format"] == (1 if name in ("frozen", "compiled") else 2)


@pytest.mark.parametrize("name", NOT_HELD)
def test_what_a_file_cannot_hold_must_be_given_again(name, path):
    model, bare = changed(name), network()
    tn.save(model, path)
    before = snapshot(bare)

    with pytest.raises(tn.CheckpointError, match="into="):
        tn.load(path)
    with pytest.raises(tn.CheckpointError, match=r"hook|parametrizations"):
        tn.load(path, into=bare)
    assert_unchanged(bare, before)
    assert_alike(tn.load(path, into=changed(name)), model)


@pytest.mark.parametrize("name", HELD | NOT_HELD)
def test_pruning_and_tensorizing_keep_attachments(name, path):
    model, x = changed(name), torch.rand(8, 6)
    before = snapshot(model)
    tensorized = tn.tensorize(model, rank=16, layers=["4"])
    tn.save(tensorized, path)
    pruned = tn.prune(tensorized, rank=16).model

    for result in (tensorized, pruned, tn.load(path, into=changed(name))):
        assert_alike(result, model, 1e-4)
        assert not set(result.parameters()) & set(model.parameters())
        assert attachments.is_compiled(result[0]) == attachments.is_compiled(model[0])
    assert type(attachments.uncompiled(tensorized[4])) is tn.models.LowRankLinear
    if name in ("mask", "compiled"):
        assert max(tn.prune(model, x, rank=2).ranks) == 2
    assert_unchanged(model, before)


@pytest.mark.parametrize("name", ["tie", "mask", "weight_norm", "weight_norm_hook"])
def test_a_layer_that_would_lose_an_attachment_is_not_tensorized(name):
    with pytest.raises(ValueError, match="stay dense"):
        tn.tensorize(changed(name), rank=2, layers=["1"])


def test_tied_and_masked_cores_keep_their_sizes():
    first, masked = layer(), layer()
    prune.l1_unstructured(masked, "weights_0", 0.1)
    model = nn.ModuleList([first, first.copy(share_tensors=True), masked, layer()])
    small = tn.prune(model, rank=2).model
    assert [max(it.bond_dim) for it in small] == [4, 4, 4, 2]
    assert small[0].weights_0 is small[1].weights_0
    assert_near(outputs(small[2]), outputs(masked))


def test_retraining_keeps_masks_and_hooks_on_gradients():
    model = changed("mask")
    model[3].weight.register_hook(torch.zeros_like)
    data = torch.rand(40, 6), torch.randint(4, (40,))
    options = {"keep": 0.8, "final_epochs": 1, "optimizer": partial(torch.optim.SGD, lr=0.1)}
    small = tn.prune_and_retrain(model, data, progress=False, **options).model
    assert torch.equal(small[1].weight == 0, model[1].weight == 0)
    assert not torch.equal(small[1].weight, model[1].weight)
    assert torch.equal(small[3].weight, model[3].weight)


def test_weights_that_differ_in_the_file_are_not_loaded_into_one_tensor(path):
    tn.save(network(), path)
    with pytest.raises(tn.CheckpointError, match=r"1\.weight and 3\.weight are tied"):
        tn.load(path, into=changed("tie"))


@pytest.mark.parametrize("packed", [False, True])
def test_frozen_cores_load_into_the_other_packing(packed, path):
    model = layer(packed=packed)
    next(model.parameters()).requires_grad_(False)
    tn.save(model, path)
    loaded = tn.load(path, into=layer(packed=not packed))
    assert [p.requires_grad for p in loaded.parameters()] == [
        p.requires_grad for p in model.parameters()
    ]


class Scaled(nn.Linear):
    def __init__(self, scale):
        super().__init__(2, 2)
        self.scale = scale


def head(expansion):
    return tn.rpn.RPNHead(3, 2, expansion)


@pytest.mark.parametrize(
    ("build", "saved", "other", "message"),
    [
        (partial(layer, 4), Poly(2), Fourier(3), "'embedding' is Poly in the file, but Fourier"),
        (partial(layer, 4), tn.embeddings.unit, tn.embeddings.add_ones, "embedding=unit"),
        (
            partial(layer, 4),
            lambda x: torch.stack([x, 1 - x], -1),
            lambda x: torch.stack([1 - x, x], -1),
            "embedding .* other values",
        ),
        (lambda it: layer(renormalize=it), False, True, "renormalize=False"),
        (lambda it: MPS(3, 2, 2, in_features=it), [0, 1], [0, 2], "in_features"),
        (network, nn.Tanh, nn.ReLU, "'2' is Tanh in the file, but ReLU"),
        (nn.LeakyReLU, 0.1, 0.2, "negative_slope=0.1"),
        (lambda it: nn.Sequential(*[nn.Tanh()] * it), 1, 2, "'1' is missing in the file"),
        (Scaled, 2, 3, "scale=2 in the file, but 3"),
        (lambda it: head(it()), tn.rpn.IdentityExpansion, tn.rpn.ReciprocalExpansion, "expansion"),
    ],
)
def test_another_architecture_is_refused_by_name(build, saved, other, message, path):
    tn.save(build(saved), path)
    tn.load(path, into=build(saved))
    with pytest.raises(tn.CheckpointError, match=message):
        tn.load(path, into=build(other))


def test_a_network_may_describe_itself_with_config(path):
    class Described(tn.TensorNetwork):
        def __init__(self, power):
            super().__init__()
            self._power = power
            tn.ParamNode((2,), ("output",), "node", self, init_method="randn")

        def config(self):
            return {"power": self._power}

    tn.save(Described(2), path)
    tn.load(path, into=Described(2))
    with pytest.raises(tn.CheckpointError, match="power=2 in the file, but 3"):
        tn.load(path, into=Described(3))


def test_other_bonds_packing_and_dropout_load_but_count_as_a_difference(path):
    model = nn.Sequential(layer(), nn.Dropout(0.1), nn.Linear(4, 2)).eval()
    other = nn.Sequential(layer(9, packed=False), nn.Dropout(0.5), nn.LazyLinear(2))
    tn.save(model, path)
    header = files.read(path)[0]

    assert checkpoint.first_difference(header, model) is None
    assert "bond_dim" in checkpoint.first_difference(header, other)
    assert_near(outputs(tn.load(path, into=other)), outputs(model), 1e-6)


@pytest.mark.parametrize(
    "file", sorted((ROOT / "tests/files/format-1").glob("*.safetensors")), ids=lambda it: it.stem
)
def test_older_files_are_checked_against_their_architecture(file):
    model = tn.load(file, into=tn.load(file))
    assert seen_by(model).is_partial
    with pytest.raises(tn.CheckpointError, match="but Identity in the model"):
        tn.load(file, into=nn.Identity())


def test_provenance_goes_with_the_weights(path):
    model, stale = network(), network()
    update_provenance(model, task="regression", seen={"n_samples": 3})
    update_provenance(model[0], seen={"n_samples": 5})
    update_provenance(stale[1], seen={"n_samples": 7})
    tn.save(compiled(model), path)

    assert provenance_of(tn.tensorize(model, rank=1, layers=["4"])).task == "regression"
    for loaded in (tn.load(path), tn.load(path, into=stale)):
        assert list(map(provenance_of, loaded.modules())) == list(
            map(provenance_of, model.modules())
        )


def test_an_older_file_of_one_wrapped_layer_has_seen_unknown_data(path):
    tn.save(nn.Sequential(nn.Linear(2, 2)), path)
    header, tensors = files.read(path)
    del header["provenance"]
    files.write(path, header, tensors)
    assert seen_by(tn.load(path)).is_partial


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_save_replaces_only_regular_files(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to(tmp_path / "pipe")
    for name, message in [("pipe", "pipe"), ("link", "pipe"), ("", "folder"), ("new/", "folder")]:
        with pytest.raises(OSError, match=f"is a {message}"):
            tn.save(nn.Linear(2, 2), f"{tmp_path}/{name}")
    assert stat.S_ISFIFO((tmp_path / "pipe").stat().st_mode)
    assert sorted(it.name for it in tmp_path.iterdir()) == ["link", "pipe"]
