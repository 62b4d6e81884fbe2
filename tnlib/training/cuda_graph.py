"""Replays the forward and backward pass of a step as one CUDA graph."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from tnlib.kernels.modes import CACHED
from tnlib.training.distributed import Share
from tnlib.training.trials import agree, undone

Results = tuple[Tensor, ...]
_WARM_UP_STEPS = 3
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def _is_known(code: object) -> bool:
    """Return whether a class or a function is tnlib's or torch's."""
    return str(getattr(code, "__module__", "")).partition(".")[0] in ("tnlib", "torch")


def _is_fixed(module: nn.Module) -> bool:
    return (
        _is_known(type_before_parametrizations(module))
        and all(_is_known(value) for value in vars(module).values() if callable(value))
        and not any(getattr(module, hooks) for hooks in _MODULE_HOOKS)
        and not isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule)
        and "_orig_mod" not in module._modules  # torch.compile has graphs of its own.
        and getattr(module, "momentum", 0) is not None  # Batch norm then counts on the host.
    )


def can_capture(model: nn.Module) -> bool:
    """Return whether a model runs only code that is the same on every call, and none of a user's."""
    return (
        all(map(_is_fixed, model.modules()))
        and not any(getattr(it, hooks) for it in model.parameters() for hooks in _TENSOR_HOOKS)
        and not nn.modules.module._has_any_global_hook()
    )


class Captured:
    """Wraps ``gradients(share)`` for a model on CUDA. Batches of the first one's shape replay a graph.

    The first steps run as usual. If the last of them waits for the device, as an SVD does, all later
    steps run as usual too. So they do, after a warning, if capturing raises, or if the graph's first
    step differs from an ordinary one on the same batch.

    A graph cannot run a plan again in a wider dtype, and gives NaN instead. So a step whose loss or
    gradient is not finite is taken again in the ordinary way.
    """

    def __init__(
        self, gradients: Callable[[Share], Results], model: nn.Module, parameters: Sequence[Tensor]
    ) -> None:
        self.gradients, self.model, self.parameters = gradients, model, parameters
        self.shown: set[str] = set()
        self.is_off = False
        self.reset()

    def reset(self) -> None:
        """Start anew, since the model may have been changed."""
        self.is_off = self.is_off or not can_capture(self.model)
        self.graph: torch.cuda.CUDAGraph | None = None
        self.inputs: Results = ()
        self.results: Results = ()
        self.grads: list[Tensor | None] = []
        self.n_warm, self.is_proven = 0, False
        self.buffers: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}

    def __call__(self, share: Share) -> Results:
        try:
            return self._step(share)
        except torch.OutOfMemoryError:
            if self.graph is None:
                raise
        self._give_up("an ordinary step has no room beside it")
        return self.gradients(share)

    def _step(self, share: Share) -> Results:
        x, y = share.x, share.y
        if self.is_off or not isinstance(x, Tensor) or y is None:
            return self.gradients(share)
        if not self.inputs:  # Kernels may wait for the device on their first use.
            self.inputs = torch.empty_like(x), torch.empty_like(y)
            for buffer in self.model.buffers():
                own, copies = self.buffers.setdefault(buffer.dtype, ([], []))
                own.append(buffer)
                copies.append(torch.empty_like(buffer))
            return self.gradients(share)
        fits = (x.shape, y.shape) == tuple(fixed.shape for fixed in self.inputs)
        if not fits or share.sample_weights is not None:
            return self.gradients(share)
        for fixed, given in zip(self.inputs, (x, y), strict=True):
            fixed.copy_(given)
        with torch.cuda.device(x.device):
            if self.n_warm == _WARM_UP_STEPS and not self.is_proven:
                return self._prove()
            *results, is_finite = self._replay() if self.is_proven else self._warm_up()
        if is_finite:
            return tuple(results)
        for own, copies in self.buffers.values():
            torch._foreach_copy_(own, copies)
        return self.gradients(share)

    def _on_fixed_inputs(self) -> Results:
        """Take a step that can be undone. Returns its results, and whether they are finite."""
        for own, copies in self.buffers.values():
            torch._foreach_copy_(copies, own)
        x, y = self.inputs
        loss, n_correct, norm, output = self.gradients(Share(x, y, len(x)))
        return loss, n_correct, norm, output, loss + norm < math.inf

    def _warm_up(self) -> Results:
        if not self.n_warm:
            self.stream = torch.cuda.Stream()  # On the model's device, which is the current one.
        self.n_warm += 1
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream), self._noting_waits() as waits:
            results = self._on_fixed_inputs()
        torch.cuda.synchronize()
        self.is_off = bool(waits) and self.n_warm == _WARM_UP_STEPS
        return results

    @contextmanager
    def _noting_waits(self) -> Iterator[list[str]]:
        """Collect torch's warnings about waiting for the device, and show each other one once."""
        waits: list[str] = []
        mode = torch.cuda.get_sync_debug_mode()
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.filterwarnings("always", ".*called a synchronizing")
                warnings.filterwarnings("ignore", "Synchronization debug mode")
                torch.cuda.set_sync_debug_mode("warn")
                try:
                    yield waits
                finally:
                    torch.cuda.set_sync_debug_mode(mode)
        finally:
            for it in caught:
                if "called a synchronizing" in (text := str(it.message)):
                    waits.append(text)
                elif text not in self.shown:
                    self.shown.add(text)
                    warnings.showwarning(it.message, it.category, it.filename, it.lineno)

    def _prove(self) -> Results:
        """Take an ordinary step, and keep a graph only if it gives the same from the same state."""
        problem = ""
        try:
            with undone(self.model):
                self.graph = self.graph or self._capture()
            with undone(self.model):
                is_finite, *found = self._effects(self._replay())
        except Exception as error:  # If it is the model's own, the ordinary step raises it again.
            problem = f"{type(error).__name__}: {error}".partition("\n")[0]
        if problem:  # Only now is the failed attempt's memory free.
            x, y = self.inputs
            self._give_up(f"capturing it raised {problem}")
            return self.gradients(Share(x, y, len(x)))
        results = self._on_fixed_inputs()
        _, *expected = self._effects(results)
        self.is_proven = len(found) == len(expected) and all(map(agree, found, expected))
        if is_finite and not self.is_proven:
            self._give_up("its results differ from those of an ordinary step")
        return results[:-1]

    def _effects(self, results: Results) -> list[Tensor]:
        """Return copies of all that a step gave. Gradients are joined, as some may be mere noise."""
        grads = [it.grad.flatten() for it in self.parameters if it.grad is not None]
        buffers = [it.detach().clone() for it in self.model.buffers()]
        return [*reversed(results), torch.cat(grads), *buffers]

    def _give_up(self, reason: str) -> None:
        self.is_off = True
        self.reset()
        message = (
            f"fit goes on without a CUDA graph, as {reason}. To skip it, pass cuda_graph=False"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _capture(self) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as a loader's, may go on using the device meanwhile.
        capture = torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local")
        try:
            # A capture that fails does not switch back from its stream by itself.
            with torch.cuda.stream(self.stream), capture:
                self.results = self._on_fixed_inputs()
        except Exception:
            # It may also leave the generator marked as capturing, which a copy of its state is not.
            generator = torch.cuda.default_generators[torch.cuda.current_device()]
            generator.graphsafe_set_state(generator.clone_state())
            raise
        self.grads = [parameter.grad for parameter in self.parameters]
        self.tables = list(CACHED.values())
        return graph

    def _replay(self) -> Results:
        assert self.graph is not None
        self.graph.replay()
        for parameter, grad in zip(self.parameters, self.grads, strict=True):
            parameter.grad = grad  # An ordinary step may have replaced it.
        return tuple(result.clone() for result in self.results)
