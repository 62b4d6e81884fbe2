"""Keeps compiled kernels on disk.

Numba's own cache watches only the file that defines a kernel, and trusts what it reads. Here an
entry counts only if it is whole and was compiled from exactly the present sources of all kernels.
"""

import hashlib
import pickle
import secrets
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, serialize


def _sources() -> bytes:
    files = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


# Read at import, so that an upgrade under a running process does not relabel the old code.
_VERSION = _sources() + f"{numba.__version__} {numba.config.BOUNDSCHECK}".encode()


def _seal(payload: bytes) -> bytes:
    return hashlib.sha256(_VERSION + payload).digest()


class _Entries:
    """A file for each signature and processor: a seal, then the pickled machine code."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name = folder, name

    def _path(self, key: tuple[object, ...]) -> Path:
        variant = hashlib.sha256(repr(key[:2]).encode()).hexdigest()[:16]
        return self.folder / f"{self.name}.{sys.implementation.cache_tag}.{variant}.nbc"

    def load(self, key: tuple[object, ...]) -> object:
        try:
            content = self._path(key).read_bytes()
        except OSError:
            return None
        seal, payload = content[:32], content[32:]
        return pickle.loads(payload) if seal == _seal(payload) else None

    def save(self, key: tuple[object, ...], code: object) -> None:
        path, payload = self._path(key), serialize.dumps(code)
        draft = path.with_suffix(f".{secrets.token_hex(4)}.tmp")
        try:
            draft.write_bytes(_seal(payload) + payload)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


class _Cache(caching.FunctionCache):
    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__(function)
        name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"
        self._cache_file = _Entries(Path(self.cache_path), name)

    def save_overload(self, signature: object, code: object) -> None:
        with suppress(OSError):  # A full disk only costs the next process a compilation.
            super().save_overload(signature, code)


def cached_jit(**options: object) -> Callable[[Callable[..., object]], Any]:
    """Return a decorator that compiles a kernel, and keeps it on disk if anywhere is writable."""

    def decorate(function: Callable[..., object]) -> Any:
        settings = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, **options}
        kernel = numba.njit(**settings)(function)
        with suppress(RuntimeError):
            kernel._cache = _Cache(function)
        return kernel

    return decorate
