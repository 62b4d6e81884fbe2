"""The checkpoint file: tensors and one JSON header, in the safetensors format."""

import json
import os
import secrets
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from tnlib.errors import CheckpointError

_FORMATS = ("1", "2")
PathLike = str | os.PathLike[str]


def _checksum(header: str, tensors: Mapping[str, Tensor]) -> str:
    total = zlib.crc32(header.encode())
    for name, tensor in sorted(tensors.items()):
        total = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), total)
        total = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy(), total)  # type: ignore[arg-type]
    return f"{total:08x}"


def target_of(path: PathLike) -> Path:
    """Return the file that writing to ``path`` creates or replaces, which is never a special one."""
    target = Path(path).expanduser().resolve()
    if target.is_dir() or os.path.basename(path) in ("", ".", ".."):
        raise IsADirectoryError(f"{path} is a folder; name a file")
    if Path(path).expanduser().exists() and not target.is_file():
        raise FileExistsError(f"{path} is a pipe, socket or device; name a regular file")
    return target


def write_atomically(path: PathLike, content: bytes) -> None:
    """Replace a file, so that whatever happens it holds either the old content or the new."""
    target = target_of(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def write(path: PathLike, header: dict[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """Write a file in the header's format. Complex tensors are stored with a last axis of 2."""
    stored = {}
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"only tensors can be saved, and {name!r} is a {type(tensor).__name__}")
        own = tensor.detach().resolve_conj().cpu().clone(memory_format=torch.contiguous_format)
        stored[name] = torch.view_as_real(own) if own.is_complex() else own
    text = json.dumps(
        {**header, "complex": [name for name, t in tensors.items() if t.is_complex()]}
    )
    metadata = {
        "tnlib_format": str(header.get("format", 1)),
        "header": text,
        "crc32": _checksum(text, stored),
    }
    write_atomically(path, safetensors.torch.save(stored, metadata))


def read(path: PathLike) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return a file's header, and its tensors on the CPU."""
    file = Path(path).expanduser()
    with file.open("rb") as stream:  # Also gives Python's own errors for a missing file.
        start = stream.read(2)
    try:
        with safetensors.safe_open(file, framework="pt") as opened:
            metadata = opened.metadata() or {}
            _check_version(path, metadata.get("tnlib_format"))
            # Copies, because the file is memory-mapped and may be replaced while they live.
            tensors = {name: opened.get_tensor(name).clone() for name in opened.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        cause = f"is cut short, damaged, or not a safetensors file ({error})"
        if start == b"PK":
            cause = "is a zip archive, as from torch.save; open it with torch.load"
        raise CheckpointError(f"{path} {cause}") from error
    if metadata.get("crc32") != _checksum(metadata.get("header", ""), tensors):
        raise CheckpointError(f"{path} is damaged: its checksum does not match")
    header = json.loads(metadata["header"])
    return header, tensors | {
        name: torch.view_as_complex(tensors[name]) for name in header["complex"]
    }


def _check_version(path: PathLike, version: str | None) -> None:
    if version is None:
        raise CheckpointError(f"{path} is a safetensors file, but tnlib.save did not write it")
    if version not in _FORMATS:
        raise CheckpointError(
            f"{path} has format {version[:20]}, and this tnlib reads formats up to "
            f"{_FORMATS[-1]}; upgrade tnlib"
        )
