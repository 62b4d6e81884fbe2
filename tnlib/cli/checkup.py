"""``tnlib doctor``: runs a model for each kernel on each device, and compares it with a reference."""

import copy
import platform
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import tnlib as tn
from tnlib.cli.speed import seconds_per_step
from tnlib.devices import working_devices
from tnlib.linalg.chains import exact

_TOLERANCE = 1e-3
_BATCH = 37  # No whole number of vectors or blocks.
_NOISE = 0.05  # Default starts are so near the identity that they would hide a wrong product.
_TIMED_INPUTS, _TIMED_BOND, _TIMED_BATCH = 784, 10, 64


def _layer(n_inputs: int, bond: int, **options: Any) -> nn.Module:
    return tn.models.MPSLayer(
        n_inputs + 1, None, 10, bond, embedding=tn.embeddings.Poly(2), **options
    )


def _pruned() -> nn.Module:
    return tn.prune(_layer(32, 6, std=_NOISE), torch.rand(64, 32), keep=0.4).model


def _tree() -> nn.Module:
    shapes = [[3, 3, 4], [4, 4, 4], [4, 4, 4], [4, 4, 4], [4, 4, 10]]
    return tn.models.Tree([16, 8, 4, 2, 1], shapes, embedding=tn.embeddings.Poly(2))


# Each takes 32 inputs.
MODELS: dict[str, Callable[[], nn.Module]] = {
    "chain": partial(_layer, 32, 10),
    "wide chain": partial(_layer, 32, 48),
    "complex chain": partial(_layer, 32, 6, dtype=torch.complex64),
    "pruned chain": _pruned,
    "ring": partial(_layer, 32, 6, boundary="pbc"),
    "uniform chain": lambda: tn.models.UMPSLayer(33, None, 10, 6, embedding=tn.embeddings.Poly(2)),
    "tree": _tree,
    "Taylor network": lambda: tn.rpn.taylor_network([32, 24, 10]),
    "KAN": lambda: tn.rpn.kan([32, 16, 10]),
}


class _Case(NamedTuple):
    """A model, its input, the gradient at its output, and what the reference makes of those."""

    model: nn.Module
    x: Tensor
    direction: Tensor
    expected: list[Tensor]


def _joined(output: Tensor, grads: Sequence[Tensor]) -> list[Tensor]:
    """Return the output, the gradient of the input, and that of all weights."""
    return [exact(output), exact(grads[0]), torch.cat([exact(it).flatten() for it in grads[1:]])]


def _case(build: Callable[[], nn.Module]) -> _Case:
    model, x = build().eval(), torch.rand(_BATCH, 32)
    for weight in model.parameters():
        weight.detach().add_(torch.randn_like(weight), alpha=_NOISE)
    weights = {name: exact(it) for name, it in model.named_parameters()}
    buffers = {name: exact(it) for name, it in model.named_buffers() if it.is_floating_point()}

    def call(x: Tensor, weights: dict[str, Tensor]) -> Tensor:
        return torch.func.functional_call(model, (weights, buffers), (x,))

    output, pull_back = torch.func.vjp(call, exact(x), weights)[:2]  # Runs no compiled kernel.
    direction = torch.randn_like(output)
    grad_x, grads = pull_back(direction)
    direction = direction.to(next(model.parameters()).dtype)
    return _Case(model, x, direction, _joined(output, [grad_x, *grads.values()]))


def _engines(explanation: str) -> str:
    """Return what the column "runs in" holds, in all tables of an explanation."""
    found, column = set(), slice(0)
    for line in explanation.splitlines():
        if line.startswith("step "):
            column = slice(line.index("runs in"), line.index("does"))
        elif line.partition(" ")[0].isdigit() and " flops at " not in line:
            found.add(line[column].strip())
    return ", ".join(sorted(found))


def _checked(case: _Case, device: torch.device) -> tuple[str, float]:
    """Return what runs the model on a device, and its largest relative error."""
    model: Any = copy.deepcopy(case.model).to(device)
    x = case.x.to(device).detach().requires_grad_()
    output = model(x)
    grads = torch.autograd.grad(output, [x, *model.parameters()], case.direction.to(device))
    pairs = zip(_joined(output, grads), case.expected, strict=True)
    errors = torch.stack([(found - wanted).norm() / wanted.norm() for found, wanted in pairs])
    return _engines(str(model.explain(batch_size=_BATCH))), float(errors.max())


def _devices() -> Iterator[torch.device]:
    for device in reversed(list(working_devices())):
        if device.type == "cuda":
            yield from (torch.device("cuda", i) for i in range(torch.cuda.device_count()))
        else:
            yield device


def _title(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"cpu (threads: {torch.get_num_threads()})" if device.type == "cpu" else str(device)


def _step(device: torch.device) -> str:
    data = torch.rand(1024, _TIMED_INPUTS), torch.randint(10, (1024,))
    model = _layer(_TIMED_INPUTS, _TIMED_BOND)
    seconds = seconds_per_step(model, data, device, "classification", _TIMED_BATCH)
    sizes = f"{_TIMED_INPUTS} inputs, bond {_TIMED_BOND}, batch {_TIMED_BATCH}"
    return f"{seconds * 1e3:.2f} ms ({sizes})"


def _verdict(case: _Case, device: torch.device) -> str:
    engines, error = _checked(case, device)
    text = f"{engines:<24}error {error:.0e}"
    if not error <= _TOLERANCE:
        raise ArithmeticError(text)
    return text


def report() -> list[str]:
    """Print a line for each check on each device. Returns the names of those that failed."""
    print(f"tnlib {tn.__version__}, torch {torch.__version__}, {platform.platform(terse=True)}")
    print("Outputs and gradients against plain torch in float64. The first run compiles kernels.")
    torch.manual_seed(0)
    checks: dict[str, Callable[[torch.device], str]]
    checks = {name: partial(_verdict, _case(build)) for name, build in MODELS.items()}
    checks["training step"] = _step
    failed = []
    for device in _devices():
        print(f"\n{_title(device)}", flush=True)
        for name, check in checks.items():
            try:
                line = f"ok      {check(device)}"
            except Exception as error:  # The other checks are still worth having.
                line = "FAILED  " + str(error).partition("\n")[0]
                failed.append(f"{name} on {device}")
            print(f"  {name:<16}{line}", flush=True)
    return failed
