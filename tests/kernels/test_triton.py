"""The Triton kernels: on a GPU if there is one, and else in Triton's interpreter and its compiler."""

import copy
import re
import time
from unittest import mock

import pytest
import torch

import tnlib as tn
from tests.contract.cases import CASES
from tests.helpers import assert_near, run_python
from tests.kernels.test_chain import check_backend
from tnlib.compiler import cost, ops
from tnlib.kernels import bridge, trial
from tnlib.kernels.layer_norm.compiled import LayerNormCall

triton = pytest.importorskip("triton")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
MODELS = ["MPSLayer", "MPSLayer-pruned", "DualLPHMReconciliation", "BSplineExpansion"]


def check_chain(seed, batch, device, block, **limits):
    from tnlib.kernels.chain import gpu

    usual = cost.carrying_on_gpu
    forced = lambda bond, phys, _: usual(bond, phys, 1 if block == 1 else 10**9)  # noqa: E731
    with mock.patch.object(cost, "carrying_on_gpu", forced):
        check_backend(gpu, seed, batch, torch.float32, device, rings=False, maps=False, **limits)


def check_model(name, batch, device):
    """Compare with float64, which never runs in Triton."""
    model, x, found = CASES[name].build(), CASES[name].input(batch), []
    for weight in model.parameters():
        weight.detach().add_(torch.randn_like(weight), alpha=0.2)
    trial._verdicts.clear()
    for dtype in (torch.float32, torch.float64):
        own, given = copy.deepcopy(model).to(device, dtype), x.to(device, dtype).requires_grad_()
        output = own(given)
        grads = torch.autograd.grad(output.square().sum(), [given, *own.parameters()])
        found.append([output, grads[0], torch.cat([it.flatten() for it in grads[1:]])])
    for actual, expected in zip(*found, strict=True):
        assert_near(actual, expected, 1e-4)
    assert set(trial._verdicts.values()) == {True}


def in_the_interpreter():
    for seed in range(4):
        check_chain(seed, [2, 21][seed % 2], "cpu", [1, 16][seed % 2], most_sites=3)
    for name in MODELS:
        CASES[name].build()  # Pruning takes long in the interpreter.
    with (
        mock.patch.object(bridge, "suits", return_value=False),
        mock.patch.object(trial, "suits_triton", lambda it: it[0].dtype == torch.float32),
        mock.patch.object(trial, "_seconds", return_value=1.0),
        mock.patch.object(tn.kernels.chain, "_TRIED_SITES", 2),
    ):
        for name in MODELS:
            check_model(name, 2, "cpu")


def test_the_kernels_match_the_reference_in_the_interpreter():
    run_python(f"import {__name__} as it; it.in_the_interpreter()", TRITON_INTERPRET="1")


@needs_gpu
@pytest.mark.parametrize("block", [1, 16])
@pytest.mark.parametrize("seed", range(9))
def test_the_chain_matches_the_reference_on_a_gpu_whatever_tf32_says(seed, block, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    check_chain(seed, [1, 64, 300][seed % 3], "cuda", block, most_bond=[16, 32, 64][seed // 3])


@needs_gpu
@pytest.mark.parametrize("batch", [1, 1000])
@pytest.mark.parametrize("name", MODELS)
def test_a_model_matches_the_reference_on_a_gpu(name, batch, monkeypatch):
    monkeypatch.setenv("TNLIB_TRITON", "1")
    monkeypatch.setattr(trial, "_seconds", lambda run: 1.0)
    check_model(name, batch, "cuda")


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("name", ["forward", "backward", "gradients", "join", "join_backward"])
def test_the_chain_compiles_without_tensor_cores(name, architecture):
    from triton.backends.compiler import GPUTarget

    from tnlib.kernels.chain import gpu_kernels

    kernel = getattr(gpu_kernels, name)
    constants = {
        arg: {"BLOCK": 16, "BOND": 16}.get(arg, 1) for arg in kernel.arg_names if arg.isupper()
    }
    kinds = {"sites": "*i32", "segments": "*i32", "batch": "i32", "width": "i32"}
    kinds |= dict.fromkeys(constants, "constexpr")
    signature = {
        arg: kinds.get(arg, "i32" if arg.startswith("n_") else "*fp32") for arg in kernel.arg_names
    }
    source = triton.compiler.ASTSource(kernel, signature, constants)
    assembly = triton.compile(source, GPUTarget("cuda", architecture, 32), trial.LAUNCH).asm
    assert assembly["cubin"]
    assert "mma" not in assembly["ptx"]


def _slow(forward):
    return lambda *arguments: time.sleep(0.2) or forward(*arguments)


def _wrong(forward):
    return lambda call, tensors, keep: forward(call, [it * 1.01 for it in tensors], keep)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda _: None, "cannot run .TypeError"),
        (_wrong, "differ"),
        (_slow, "times as long"),
        (None, None),
    ],
)
def test_a_kernel_proves_itself_once_or_steps_aside(spoil, message, monkeypatch, recwarn):
    call = LayerNormCall(ops.LayerNorm((5,), ((0,), (0, 0))))
    own = trial.Trial(lambda: call, [((9, 7), 0, 1), ((8, 5), 0, 1)])
    monkeypatch.setattr(trial, "_verdicts", {})
    if spoil:
        monkeypatch.setattr(LayerNormCall, "forward", spoil(LayerNormCall.forward))
    else:
        monkeypatch.setattr(trial, "_seconds", lambda run: 1.0)
    state = torch.get_rng_state()
    with torch.inference_mode():
        verdicts = [trial.is_proven("this", 0, torch.ones(1), lambda: own) for _ in range(2)]
    assert verdicts == [not spoil] * 2
    assert [bool(re.search(message, str(it.message))) for it in recwarn] == [True] * bool(spoil)
    assert torch.equal(state, torch.get_rng_state())
