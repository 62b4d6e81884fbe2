import copy
import pickle

import pytest
import torch

import tnlib as tn
from tests.helpers import assert_near, assert_unchanged, count, dense_state, run_python, snapshot
from tnlib.embeddings import Basis, Fourier, Poly, Unit
from tnlib.models import MPS, MPSLayer

F64 = {"dtype": torch.float64}


def long_layer(**options):
    return MPSLayer(785, 3, 10, 10, **options)


def sparse_images(n=8):
    return torch.rand(n, 784) * (torch.rand(n, 784) < 0.2)


@pytest.mark.parametrize(
    "embedding",
    [
        Poly(2),
        Unit(2),
        Unit(3),
        Unit(4),
        Basis(3),
        Fourier(3),
        lambda x: torch.stack([x, 1 - x], -1),
    ],
)
def test_the_default_start_gives_outputs_near_one_for_every_embedding(embedding):
    model = MPSLayer(785, out_dim=10, bond_dim=10, embedding=embedding)
    output = model(torch.stack([torch.zeros(784), torch.ones(784), torch.rand(784)]))
    assert (output - 1).abs().max() < 0.01


@pytest.mark.parametrize("embedding", [Poly(2), Unit(3), Basis(3)])
@pytest.mark.parametrize("method", [None, "rand", "randn", "randn_eye", "canonical", "unit"])
def test_every_start_trains_at_784_sites(method, embedding):
    model = long_layer(
        init_method=method, embedding=embedding, renormalize=method is not None, packed=True
    )
    x, y, losses = sparse_images(), torch.arange(8), []
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    for _ in range(30):
        optimizer.zero_grad()
        losses.append(torch.nn.functional.cross_entropy(model(x), y))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]
    assert all(model.mats_env[site].grad.any() for site in (0, 391, 784))


def test_sizes_may_differ_from_site_to_site():
    model = MPSLayer(
        7, [2, 3, 4, 2, 3, 4], 5, [1, 2, 3, 4, 3, 2], out_position=1, init_method="randn", **F64
    )
    data = [torch.rand(4, size, **F64) for size in model.in_dim]
    assert_near(
        model(data), torch.einsum("aobcdef,na,nb,nc,nd,ne,nf->no", dense_state(model), *data)
    )
    with pytest.raises(tn.ShapeError, match="batches of 1 and of 4"):
        model([data[0][:1], *data[1:]])


@pytest.mark.parametrize("n_batches", [0, 2])
def test_any_number_of_batch_axes(n_batches):
    model = MPSLayer(10, 2, 3, 4, init_method="randn", **F64)
    x = torch.rand(*(2, 3)[:n_batches], 9, 2, **F64)
    other = MPSLayer(tensors=model.tensors, n_batches=n_batches)
    assert_near(other(x), model(x.view(-1, 9, 2)).view(*x.shape[:-2], 3))


@pytest.mark.parametrize("n_features", [1, 2, 3])
@pytest.mark.parametrize("boundary", ["obc", "pbc"])
def test_very_short_chains(n_features, boundary):
    model = MPS(n_features, 2, 3, boundary, init_method="randn", **F64)
    other, x = MPS(tensors=model.tensors), torch.eye(2, **F64)[0].expand(1, n_features, 2)
    assert_near(other(x)[0], dense_state(model).flatten()[0])


def test_given_tensors_are_copied_and_never_overwritten():
    tensors = MPSLayer(5, 2, 3, 4, init_method="randn").tensors
    model = MPSLayer(tensors=tensors, init_method="unit")
    assert all(map(torch.equal, model.tensors, tensors))
    with pytest.raises(tn.ShapeError, match="tensor 1"):
        MPSLayer(tensors=[tensors[0], tensors[1][:, :, :2], *tensors[2:]])


def test_hints_change_nothing_and_renormalize_scales_the_environments():
    model, x = MPSLayer(11, 2, 3, 4, init_method="randn", **F64), torch.rand(5, 10, 2, **F64)
    assert torch.equal(model(x, inline_input=True, inline_mats=True), model(x))
    cores, left, right = model.closed_cores(), torch.ones(5, 1, **F64), torch.ones(5, 1, **F64)
    for i in range(5):
        left = torch.einsum("bl,lir,bi->br", left, cores[i], x[:, i])
        right = torch.einsum("br,lir,bi->bl", right, cores[10 - i], x[:, 9 - i])
    ends = map(torch.nn.functional.normalize, (left, right))
    assert_near(model(x, renormalize=True), torch.einsum("bl,br,lor->bo", *ends, cores[5]))


def test_a_long_model_survives_copying_pickling_and_a_new_process(tmp_path):
    model, x = long_layer(embedding=Poly(2), std=1e-3), sparse_images()
    model.trace(x[:1])
    model(x).sum().backward()
    for other in (
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        model.parameterize(False),
    ):
        assert_near(other(x), model(x), 1e-6)
    torch.save([model, x, model(x).detach()], tmp_path / "all.pt")
    code = "import sys, torch; m, x, y = torch.load(sys.argv[1], weights_only=False)"
    run_python(f"{code}; assert torch.allclose(m(x), y)", tmp_path / "all.pt")


def test_transforms_and_low_precision_modes_at_785_sites(device):
    model, x = long_layer(embedding=Poly(2), std=1e-3).to(device), sparse_images(4).to(device)
    expected = copy.deepcopy(model).cpu().double()(x.cpu().double())
    with torch.autocast(device, torch.bfloat16):
        assert_near(model(x), expected, 1e-4)
    assert_near(torch.func.vmap(model)(x[:, None])[:, 0], expected, 1e-4)
    jacobian = torch.autograd.functional.jacobian(model, x[:1], vectorize=True)
    assert_near(torch.func.jacrev(model)(x[:1]), jacobian, 1e-3)


def test_the_compiled_graph_is_whole_and_does_not_grow_with_the_chain():
    sizes = []
    for n in (64, 784):
        torch.compiler.reset()
        model, x = MPSLayer(n + 1, 3, 10, 10, embedding=Poly(2)), torch.rand(4, n)
        model.trace(x)
        compiled = torch.compile(
            model,
            fullgraph=True,
            backend=lambda graph, _: sizes.append(len(graph.graph.nodes)) or graph,
        )
        assert_near(compiled(x), model(x), 1e-5)
    assert sizes[0] == sizes[1]


def test_an_untraced_model_compiles_and_follows_pruning():
    torch.compiler.reset()
    model = MPSLayer(21, 2, 3, 4, std=0.1)
    compiled = torch.compile(model, backend="aot_eager")
    for size in (4, 7):
        x = torch.rand(size, 20, 2)
        assert_near(compiled(x), model(x), 1e-5)
        model.canonicalize(rank=2)


def test_a_complex_model_keeps_its_dtype(device):
    model = MPSLayer(10, 2, 3, 4, init_method="randn", dtype=torch.complex64)
    x = torch.rand(3, 9, 2)
    parent = torch.nn.Sequential(model.copy()).to(device)
    assert {parameter.dtype for parameter in parent.parameters()} == {torch.complex64}
    assert_near(parent(x.to(device)), model(x), 1e-4)


def test_every_copy_of_a_complex_model_stays_complex():
    model = MPSLayer(10, 2, 3, 4, init_method="randn", dtype=torch.complex128)
    x, narrow = torch.rand(3, 9, 2, **F64), model.copy().to(torch.complex64)
    for other in (
        model.copy(),
        copy.deepcopy(model),
        model.copy().double(),
        narrow.to(torch.complex128),
    ):
        assert {node.dtype for node in other.leaf_nodes.values()} == {torch.complex128}
        assert_near(other(x), model(x), 1e-6)
    norm = model.norm()
    assert not norm.is_complex()
    assert norm > 0


@pytest.mark.parametrize("packed", [True, False])
def test_parameters_are_contiguous_and_move_whatever_made_them(packed, tmp_path, device):
    built = MPSLayer(7, 2, 3, 4, init_method="unit", packed=packed)
    canonical, split = built.copy(), built.copy()
    canonical.canonicalize(oc=2, rank=3)
    for node in split.mats_env[1]["right"].svd_():
        node.parameterize()
    tn.save(canonical, tmp_path / "model")
    for model in (
        built,
        canonical,
        split,
        tn.prune(built, rank=2).model,
        tn.load(tmp_path / "model"),
    ):
        before, optimizer = snapshot(model.to(device)), torch.optim.Adam(model.parameters())
        model(torch.rand(5, 6, 2, device=device)).square().sum().backward()
        optimizer.step()
        for name, parameter in model.named_parameters():
            assert parameter.is_contiguous()
            assert not torch.equal(parameter, before[name])


@pytest.mark.parametrize("kind", [tn.models.ConvMPSLayer, tn.models.ConvUMPSLayer])
@pytest.mark.parametrize("position", [0, 2, 4])
def test_a_sliding_layer_takes_its_channels_wherever_its_output_is(kind, position):
    model = kind(2, 5, 3, 2, out_position=position)
    assert (model.in_channels, model.out_channels) == (2, 5)
    assert model(torch.rand(3, 2, 4, 4)).shape == (3, 5, 3, 3)


def test_a_uniform_state_starts_alike_whichever_sites_are_outputs():
    first, last = [tn.models.UMPS(6, 2, 3, out_features=[site], std=0) for site in (0, 5)]
    assert torch.equal(first.weights_0, last.weights_0)


def test_frozen_parameters_stay_frozen_and_unpacked_sites_freeze_alone():
    model = MPSLayer(10, 2, 3, 4).requires_grad_(False)
    model.canonicalize(rank=2)
    assert not model(torch.rand(2, 9, 2)).requires_grad
    model = MPSLayer(10, 2, 3, 4, packed=False)
    model.mats_env[0].tensor.requires_grad_(False)
    model(torch.rand(2, 9, 2)).sum().backward()
    assert [node.grad is None for node in model.mats_env[:2]] == [True, False]


def test_large_models_are_sharded_and_load_across_packings(monkeypatch):
    monkeypatch.setattr("tnlib.graph.storage.SHARD_SIZE", 100)
    model, x = MPSLayer(12, 2, 3, 4, std=0.1, **F64), torch.rand(3, 11, 2, **F64)
    loose, packed = MPSLayer(12, 2, 3, 2, packed=False, **F64), MPSLayer(12, 2, 3, 6, **F64)
    loose.load_state_dict(model.state_dict())
    packed.load_state_dict(loose.state_dict(), assign=True)
    assert len(list(model.parameters())) > 3
    for other in (model, loose, packed):
        other(x).sum().backward()
        assert_near(other(x), model(x))
        assert all(
            torch.allclose(a.grad, b.grad)
            for a, b in zip(other.mats_env, model.mats_env, strict=True)
        )


@pytest.mark.parametrize("other", [(11, 2, 3, 4), (10, 3, 3, 4), (10, 2, 5, 2)])
def test_a_state_dict_of_another_architecture_changes_nothing(other):
    model = MPSLayer(10, 2, 3, 4)
    before = snapshot(model)
    with pytest.raises(RuntimeError, match=r"expected|needs size"):
        model.load_state_dict(MPSLayer(*other).state_dict())
    assert_unchanged(model, before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_features": 10**9}, "n_features"),
        ({"bond_dim": 10**6}, "limit"),
        ({"bond_dim": [2, 2]}, "list of 4"),
        ({"in_dim": 2.5}, "in_dim"),
        ({"out_position": 5}, "out_position"),
        ({"boundary": "open"}, "obc"),
        ({"init_method": "eye"}, "init_method"),
        ({"sdt": 1}, "sdt"),
        ({"embedding": Poly(5)}, "6 components"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        MPSLayer(**{"n_features": 5, "in_dim": 2, "out_dim": 3, "bond_dim": 4, **options})


def test_the_tutorial_model_has_the_known_size():
    assert count(long_layer()) == 236_220
    with pytest.raises(tn.ShapeError, match="embed it first"):
        long_layer()(torch.rand(2, 784))
