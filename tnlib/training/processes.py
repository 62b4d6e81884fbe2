"""Working as one of several processes under ``torchrun``."""

import atexit
import os
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn


@dataclass(frozen=True)
class World:
    """This process among ``size``. With one process, every method does nothing."""

    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def total(self, values: list[float], device: torch.device) -> list[float]:
        """Sum numbers over all processes."""
        if self.size == 1:
            return values
        on_gpu = device.type == "cuda"
        tensor = torch.tensor(values, dtype=torch.float64, device=device if on_gpu else "cpu")
        dist.all_reduce(tensor)
        return tensor.tolist()

    def from_main(self, compute: Any) -> Any:
        """Call ``compute()`` in the first process, and give all of them its result or its error."""
        if self.size == 1:
            return compute()
        box: list[Any] = [None, None]
        if self.is_main:
            try:
                box[0] = compute()
            except Exception as error:  # The others would wait for ever.
                box[1] = error
        dist.broadcast_object_list(box)
        if box[1] is not None:
            raise box[1]
        return box[0]

    def gathered(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def wrap(self, model: nn.Module) -> nn.Module:
        """Return a module that averages gradients. It starts from the first process's weights."""
        if self.size == 1:
            return model
        return nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)


def current_world() -> World:
    """Join the process group if ``torchrun`` started this process."""
    if not dist.is_available():
        return World()
    if (
        not dist.is_initialized()
        and int(os.environ.get("WORLD_SIZE", "1")) > 1
        and "RANK" in os.environ
    ):
        if torch.cuda.is_available():
            torch.cuda.set_device(
                int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count()
            )
        dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
    return World(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else World()
