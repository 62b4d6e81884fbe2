"""Replays the forward and backward pass of a step as one CUDA graph."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from tnlib.modules import device_of
from tnlib.training.distributed import Share
from tnlib.training.hints import hints_of

Results = tuple[Tensor, ...]
_WARM_UP_STEPS = 3


def can_capture(model: nn.Module) -> bool:
    """Return whether a model is on CUDA and runs only code that is the same on every call."""
    return device_of(model).type == "cuda" and all(
        type(module).__module__.startswith(("tnlib.", "torch.nn."))
        and not (module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)
        and isinstance(hints_of(module).embedding, nn.Module | None)
        and getattr(module, "momentum", 0) is not None  # Batch norm then counts on the host.
        for module in model.modules()
    )


class Captured:
    """Wraps ``gradients(share)``. Batches of the first one's shape replay a graph.

    The first steps run as usual. If the last of them waits for the device, as an SVD does, or one
    leaves the dtype's range, the model cannot be captured and all later steps run as usual too.
    """

    def __init__(self, gradients: Callable[[Share], Results], parameters: Sequence[Tensor]) -> None:
        self.gradients, self.parameters = gradients, parameters
        self.inputs: tuple[Tensor, ...] = ()
        self.graph: torch.cuda.CUDAGraph | None = None
        self.n_warm, self.waits = 0, False

    def __call__(self, share: Share) -> Results:
        x, y = share.x, share.y
        if self.waits or not isinstance(x, Tensor) or y is None or share.sample_weights is not None:
            return self.gradients(share)
        self.inputs = self.inputs or (torch.empty_like(x), torch.empty_like(y))
        if (x.shape, y.shape) != tuple(fixed.shape for fixed in self.inputs):
            return self.gradients(share)
        for fixed, given in zip(self.inputs, (x, y), strict=True):
            fixed.copy_(given)
        with torch.cuda.device(x.device):
            if self.n_warm < _WARM_UP_STEPS:
                return self._warm_up()
            if self.graph is None:
                self.graph = self._capture()
            self.graph.replay()
        for parameter, grad in zip(self.parameters, self.grads, strict=True):
            parameter.grad = grad  # A batch of another shape may have replaced it.
        return tuple(result.clone() for result in self.results)

    def _on_fixed_inputs(self) -> Results:
        x, y = self.inputs
        return self.gradients(Share(x, y, len(x)))

    def _warm_up(self) -> Results:
        self.n_warm += 1
        side, mode = torch.cuda.Stream(), torch.cuda.get_sync_debug_mode()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                results = self._on_fixed_inputs()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        torch.cuda.synchronize()
        if self.n_warm == _WARM_UP_STEPS:
            self.waits = any("called a synchronizing" in str(item.message) for item in caught)
        if all(result.isfinite().all() for result in results):
            return results
        self.waits = True  # A plan that may not wait cannot run again in a wider dtype.
        return self._on_fixed_inputs()

    def _capture(self) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as a loader's, may go on using the device meanwhile.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            self.results = self._on_fixed_inputs()
        self.grads = [parameter.grad for parameter in self.parameters]
        return graph
