"""``tnlib doctor``, and how the commands and processes come by their device and threads."""

import os
import sys

import pytest
import torch
from torch import nn

from tnlib.cli import checkup, main, speed
from tnlib.training import distributed

CPU, APPLE = torch.device("cpu"), torch.device("mps")


def test_the_doctor_names_the_kernels_that_it_has_checked(capsys):
    assert main(["doctor"]) == 0
    rows = {line[:18].strip(): line[18:] for line in capsys.readouterr().out.splitlines()[::-1]}
    assert all(rows[name].startswith("ok") for name in [*checkup.MODELS, "training step"])
    assert rows["chain"].split()[1:3] == ["numba", "error"]
    assert "bytecode" in rows["tree"]


@pytest.mark.parametrize("factor", [1.01, torch.nan])
def test_the_doctor_fails_on_a_wrong_gradient(factor, monkeypatch, capsys):
    def spoil(module, inputs, output):
        if output.dtype == torch.float32 and output.requires_grad:
            output.register_hook(lambda grad: grad * factor)

    def build(plain=checkup.MODELS["chain"]):
        (model := plain()).register_forward_hook(spoil)
        return model

    monkeypatch.setattr(checkup, "MODELS", {"spoilt": build})
    monkeypatch.setattr(checkup, "seconds_per_step", lambda *_: 0.0025)
    assert main(["doctor"]) == 1
    out, error = capsys.readouterr()
    assert f"error {abs(factor - 1):.0e}" in out
    assert "2.50 ms" in out
    assert "failed: spoilt on cpu" in error


@pytest.mark.parametrize(
    ("times", "fastest"),
    [({APPLE: 2, CPU: 1}, CPU), ({APPLE: 1, CPU: 2}, APPLE), ({APPLE: "fails", CPU: 2}, CPU)],
)
def test_the_fastest_device_that_works_is_chosen(times, fastest, monkeypatch):
    monkeypatch.setattr(speed, "working_devices", lambda: times)
    monkeypatch.setattr(speed, "seconds_per_step", lambda m, d, device, *_: float(times[device]))
    assert speed.fastest_device(nn.Linear(1, 1), (torch.ones(9, 1),) * 2, None) == fastest


@pytest.mark.parametrize(
    ("devices", "flags", "expected"),
    [([CPU], [], []), ([APPLE, CPU], ["--device", "cpu"], []), ([APPLE, CPU], [], [CPU, APPLE])],
)
def test_a_command_times_devices_only_if_it_has_a_choice(
    devices, flags, expected, monkeypatch, tmp_path
):
    timed = []
    monkeypatch.setattr(speed, "working_devices", lambda: devices)
    monkeypatch.setattr(
        speed, "seconds_per_step", lambda m, d, it, *_: timed.append(it) or len(timed)
    )
    options = ["--epochs", "1", "--batch-size", "512", "-q", "-o", str(tmp_path / "a.safetensors")]
    assert main(["train", "--data", "digits", *options, *flags]) == 0
    assert timed == expected


def test_timing_leaves_the_model_and_the_generator_alone():
    model, data = nn.Linear(2, 1), (torch.rand(40, 2), torch.rand(40))
    weight, state = model.weight.clone(), torch.get_rng_state()
    speed.seconds_per_step(model, data, CPU, None, 4)
    assert torch.equal(model.weight, weight)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(("indices", "moves"), [((0, 0), ["cuda:1"]), ((3, 2), [])])
def test_processes_that_share_a_gpu_move_to_their_own(indices, moves, monkeypatch):
    devices, model, found = [torch.device("cuda", i) for i in indices], nn.Linear(1, 1), []
    monkeypatch.setattr(distributed, "device_of", lambda model: devices[1])
    monkeypatch.setattr(distributed.World, "gathered", lambda world, device: devices)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(model, "to", lambda device: found.append(str(device)))
    distributed.World(rank=1, size=2).spread(model)
    assert found == moves


@pytest.mark.parametrize(("has_nccl", "backend"), [(True, "cpu:gloo,cuda:nccl"), (False, "gloo")])
def test_processes_do_without_nccl(has_nccl, backend, monkeypatch):
    calls = []
    monkeypatch.setattr(os, "environ", {"WORLD_SIZE": "2", "RANK": "1", "LOCAL_RANK": "1"})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", calls.append)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: has_nccl)
    monkeypatch.setattr(torch.distributed, "init_process_group", calls.append)
    distributed.current_world()
    assert calls == [1, backend]


@pytest.mark.parametrize(("system", "second"), [("darwin", "workqueue"), ("linux", "omp")])
def test_on_macos_numba_starts_no_openmp_beside_torchs(system, second, monkeypatch):
    from tnlib.kernels import jit

    monkeypatch.setattr(jit.numba.config, "THREADING_LAYER_PRIORITY", ["tbb", "omp", "workqueue"])
    monkeypatch.setattr(sys, "platform", system)
    jit._avoid_a_second_openmp()
    assert jit.numba.config.THREADING_LAYER_PRIORITY[:2] == ["tbb", second]
