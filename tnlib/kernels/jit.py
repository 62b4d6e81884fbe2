"""Launching Numba kernels without disturbing torch."""

import os
import sys
import threading
from collections.abc import Sequence
from ctypes import addressof, c_char
from functools import cache
from itertools import pairwise
from types import ModuleType
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.dispatcher import Dispatcher
from numba.extending import intrinsic

from tnlib.kernels.simd import VECTOR_BYTES, Code, Intrinsic, typed

Tables = tuple[
    Any, ...
]  # A kernel's integer arguments: arrays, tuples, and flags that may be None.
MOST_THREADS: int = numba.config.NUMBA_NUM_THREADS

# Some of Numba's thread pools abort on concurrent launches, and others after a fork.
_pool = threading.Lock()
_importing_process = os.getpid()
_addresses: dict[tuple[object, ...], int] = {}


def _avoid_a_second_openmp() -> None:
    """On macOS, torch brings its own OpenMP, and the process aborts if Numba starts another copy.

    Numba's work queue is always there. A user's choice of a layer still wins.
    """
    is_chosen = "NUMBA_THREADING_LAYER_PRIORITY" in os.environ
    if sys.platform == "darwin" and not is_chosen:
        numba.config.reload_config()  # Else a variable set since the import would undo this.
        numba.config.THREADING_LAYER_PRIORITY = ["tbb", "workqueue", "omp"]


_avoid_a_second_openmp()  # Loading a parallel kernel already starts the pool.


def n_threads() -> int:
    """Return how many threads a kernel may use: torch's count, as far as Numba has them."""
    if os.getpid() != _importing_process:
        return 1
    return min(torch.get_num_threads(), MOST_THREADS)


def round_up(n: int, multiple: int) -> int:
    return (n + multiple - 1) // multiple * multiple


def cut_batch(batch: int, length: int, n_parts: int) -> list[tuple[int, int]]:
    """Return the starts and stops of even parts of a batch, in whole vectors of ``length``."""
    n_vectors = round_up(batch, length) // length
    return list(pairwise(min(batch, i * n_vectors // n_parts * length) for i in range(n_parts + 1)))


def aligned(n: int, dtype: np.dtype) -> np.ndarray:
    """Allocate through NumPy, which asks for huge pages and so saves most page faults."""
    if not n:
        return np.empty(0, dtype)
    raw = np.empty(n + VECTOR_BYTES // dtype.itemsize, dtype)
    skip = -addressof(c_char.from_buffer(raw.data)) % VECTOR_BYTES // dtype.itemsize
    return raw[skip : skip + n]


def flat(tensor: torch.Tensor) -> np.ndarray:
    """Return a tensor's values as a flat array: its own memory, if it is contiguous."""
    return tensor.numpy(force=True).ravel()


def places(tensors: Sequence[torch.Tensor]) -> np.ndarray:
    """Return each contiguous tensor's address and length."""
    numbers = [number for t in tensors for number in (t.data_ptr(), t.numel())]
    return np.array(numbers, np.int64).reshape(-1, 2)


@intrinsic
def call_compiled(_: object, address: types.Integer, arguments: types.Tuple) -> Intrinsic:
    """Call a compiled function by its address.

    Calling it by name from a parallel loop would optimize it three times more, and double the
    time to compile.
    """

    def write(code: Code, address: ir.Value, packed: ir.Value) -> None:
        builder, convention, kinds = code.builder, code.context.call_conv, list(arguments)
        pointer = convention.get_function_type(types.none, kinds).as_pointer()
        function, values = builder.inttoptr(address, pointer), cgutils.unpack_tuple(builder, packed)
        status, _ = convention.call_function(builder, function, types.none, kinds, values)
        with builder.if_then(status.is_error):
            convention.return_status_propagate(builder, status)

    return typed(types.void(types.intp, arguments), write)


def _address(kernel: Dispatcher, dtype: np.dtype, args: tuple[object, ...]) -> int:
    if (key := (kernel, dtype, *map(type, args[0]))) not in _addresses:  # type: ignore[call-overload]
        kinds = tuple(map(numba.typeof, (0, *args)))
        kernel.compile(kinds)
        result = kernel.overloads[kinds]
        name = result.fndesc.llvm_func_name
        _addresses[key] = result.library.get_pointer_to_function(name)
    return _addresses[key]


@cache
def _start_pool() -> None:
    torch_threads = torch.get_num_threads()
    numba.get_num_threads()
    if torch.get_num_threads() != torch_threads:  # Starting Numba's pool overwrites it.
        torch.set_num_threads(torch_threads)


def launch(
    module: ModuleType,
    tables: Tables,
    arrays: tuple[np.ndarray, ...],
    *,
    n_tasks: int,
    scratch: int,
) -> None:
    """Run ``module.run_task(task, tables, (*arrays, scratch))`` for each task.

    Args:
        module: Has that kernel, and its parallel loop ``run_tasks(address, tables, arrays)``.
        tables: Its integer arguments.
        arrays: Its others. The first has the floating dtype, and no other type varies.
        n_tasks: How many tasks there are, at most ``n_threads()``.
        scratch: The number of floats that each task needs for itself.
    """
    one, every, dtype = module.run_task, module.run_tasks, arrays[0].dtype
    args = (tables, (*arrays, aligned(n_tasks * scratch, dtype).reshape(n_tasks, scratch)))
    if n_tasks == 1 or not _pool.acquire(blocking=False):
        for task in range(n_tasks):
            one(task, *args)
        return
    try:
        _start_pool()
        usual = numba.get_num_threads() if n_tasks < MOST_THREADS else 0
        if usual:
            numba.set_num_threads(n_tasks)
        try:
            every(_address(one, dtype, args), *args)
        finally:
            if usual:
                numba.set_num_threads(usual)
    finally:
        _pool.release()
