import errno
import json
import signal
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import tnlib as tn
from tests.helpers import ROOT, assert_near, assert_unchanged, run_python, snapshot
from tnlib.checkpoint import files

FORMAT_1 = ROOT / "tests" / "files" / "format-1"
EXPECTED = json.loads((FORMAT_1 / "expected.json").read_text())


@pytest.fixture
def path(trained, tmp_path):
    tn.save(trained, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("name", EXPECTED)
def test_files_of_format_1_still_open(name):
    x, expected = map(torch.tensor, EXPECTED[name])
    assert_near(tn.load(FORMAT_1 / f"{name}.safetensors")(x), expected, 1e-5)


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float64, torch.complex64, torch.complex128]
)
def test_dtypes_and_frozen_parameters_survive(dtype, tmp_path):
    model = tn.models.MPSLayer(9, 2, 3, 4, dtype=dtype, packed=False)
    model.left_node.tensor.requires_grad_(False)
    tn.save(model, tmp_path / "new" / "módel ü.st")
    loaded = tn.load(str(tmp_path / "new" / "módel ü.st"))
    assert_unchanged(loaded, snapshot(model))
    assert [(p.dtype, p.requires_grad) for p in loaded.parameters()] == [
        (p.dtype, p.requires_grad) for p in model.parameters()
    ]


def test_torch_layers_and_shared_modules_need_no_constructor(tmp_path):
    shared = nn.Linear(10, 10)
    model = nn.Sequential(
        tn.baselines.cnn(), shared, nn.BatchNorm1d(10), nn.LayerNorm(10), shared
    ).eval()
    tn.save(model, tmp_path / "model")
    loaded, x = tn.load(tmp_path / "model"), torch.rand(2, 784)
    assert torch.equal(loaded(x), model(x))
    assert loaded[1] is loaded[4]


def test_what_tnlib_cannot_build_needs_into_and_is_filled_whole_or_not_at_all(tmp_path):
    def build(width=3):
        layer = tn.models.MPSLayer(5, None, 3, 4, embedding=lambda x: torch.stack([x, 1 - x], -1))
        return nn.Sequential(layer, nn.Linear(3, width))

    model, x, wrong = tn.prune(build(), rank=2).model, torch.rand(2, 4), build(5)
    tn.save(model, tmp_path / "model")
    with pytest.raises(tn.CheckpointError, match=r"a function.*into="):
        tn.load(tmp_path / "model")
    assert torch.equal(tn.load(tmp_path / "model", into=build())(x), model(x))
    before = snapshot(wrong)
    with pytest.raises(tn.CheckpointError, match="does not fit"):
        tn.load(tmp_path / "model", into=wrong)
    assert_unchanged(wrong, before)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "cut short"),
        (lambda path: path.write_bytes(b""), "cut short"),
        (lambda path: path.write_bytes(b"\xff" * 64), "not a safetensors file"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\x01"), "checksum"),
        (lambda path: torch.save({}, path), "torch.load"),
        (
            lambda path: safetensors.torch.save_file({"w": torch.ones(1)}, path),
            "tnlib.save did not write",
        ),
        (
            lambda path: safetensors.torch.save_file({}, path, {"tnlib_format": "3"}),
            "format 3.*upgrade",
        ),
    ],
)
def test_a_bad_file_is_named_with_its_cause(path, spoil, cause):
    spoil(path)
    with pytest.raises(tn.CheckpointError, match=f"model.safetensors.*{cause}"):
        tn.load(path)


def test_no_changed_byte_goes_unnoticed(path, trained):
    content, generator = path.read_bytes(), torch.Generator().manual_seed(0)
    for position in torch.randint(1500, (60,), generator=generator).tolist():
        path.write_bytes(
            content[:position] + bytes([content[position] ^ 4]) + content[position + 1 :]
        )
        with pytest.raises(tn.CheckpointError):
            tn.load(path)


@pytest.mark.skipif(sys.platform != "linux", reason="limits memory through rlimit")
def test_impossible_sizes_are_refused_under_a_cap_on_memory_and_time(path):
    code = """
        import copy, resource, sys, pytest, tnlib as tn
        from tnlib.checkpoint import files

        header, tensors = files.read(sys.argv[1])
        in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + 10**9,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
        poly = {"class": "embeddings.Poly", "arguments": {"degree": 10**9}}
        changes = [{"n_features": 10**12}, {"out_dim": 10**7}, {"bond_dim": 10**9}]
        changes += [{"embedding": poly}, {"device": "cpu"}]
        saved = header["architecture"]
        designs = [{**saved, "arguments": saved["arguments"] | change} for change in changes]
        designs += [
            {"class": "nn.Linear", "arguments": {"in_features": 10**6, "out_features": 10**6}},
            {"class": "rpn.RPNHead", "arguments": {"m": 10**4, "n": 10**5, "memory_budget": 10**15}},
            {"class": "os.system", "arguments": {}},
            [],
        ]
        files_to_try = [({**header, "architecture": design}, tensors) for design in designs]
        files_to_try.append((header, tensors | {"weight_shapes": tensors["weight_shapes"].abs() * 1000}))
        for content in files_to_try:
            files.write(sys.argv[1], *content)
            with pytest.raises(tn.CheckpointError, match="no valid model"):
                tn.load(sys.argv[1])
    """
    assert run_python(code, path, OMP_NUM_THREADS="1").returncode == 0


def test_a_full_disk_loses_nothing(path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(files.os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        tn.save(nn.Linear(2, 2), path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_kill_during_save_loses_nothing(path):
    code = """
        import os, signal, sys, torch, tnlib as tn

        os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
        tn.save(torch.nn.Linear(2, 2), sys.argv[1])
    """
    before = path.read_bytes()
    assert run_python(code, path, check=False).returncode == -signal.SIGKILL
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    "file", sorted((ROOT / "models").glob("*.safetensors")), ids=lambda file: Path(file).stem
)
def test_the_shipped_models_open_and_take_flat_images(file):
    output = tn.load(file)(torch.zeros(2, 784))
    assert output.isfinite().all()
    assert len(output) == 2
