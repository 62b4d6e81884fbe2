"""The checkpoint file: tensors and one JSON header, in the safetensors format."""

import json
import os
import secrets
import zlib
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from tnlib.errors import CheckpointError

_FORMATS = ("1", "2")
PathLike = str | os.PathLike[str]
Json = Any  # Whatever json.loads returns.
Header = dict[str, Json]


def encode(value: object, other: Callable[[object], Json]) -> Json:
    """Return JSON that tags containers, as in ``{"tuple": [1, 2]}``. ``other`` tags all else."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, dict):  # As pairs, because an optimizer's keys are not text.
        pairs = encode([list(pair) for pair in value.items()], other)
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if isinstance(value, list | tuple):
        items = [encode(item, other) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    return value if isinstance(value, int | float | str | None) else other(value)


def decode(value: Json, other: Callable[[Json], object]) -> Any:
    """Invert ``encode``. A ``"dict"`` may also hold a JSON object."""
    match value:
        case list():
            return [decode(item, other) for item in value]
        case {"tuple": items}:
            return tuple(decode(items, other))
        case {"dict": dict(named)}:
            return {name: decode(item, other) for name, item in named.items()}
        case {"dict": pairs}:
            return dict(decode(pairs, other))
        case {"counter": pairs}:
            return Counter(dict(decode(pairs, other)))
    return other(value) if isinstance(value, dict) else value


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


def write(path: PathLike, header: Header, tensors: Mapping[str, Tensor]) -> None:
    """Write a file in the header's format. Complex tensors are stored with a last axis of 2."""
    stored = {}
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"only tensors can be saved, and {name!r} is a {type(tensor).__name__}")
        own = tensor.detach().resolve_conj().cpu().clone(memory_format=torch.contiguous_format)
        stored[name] = torch.view_as_real(own) if own.is_complex() else own
    text = json.dumps({**header, "complex": [key for key, t in tensors.items() if t.is_complex()]})
    version = str(header.get("format", 1))
    metadata = {"tnlib_format": version, "header": text, "crc32": _checksum(text, stored)}
    write_atomically(path, safetensors.torch.save(stored, metadata))


def read(path: PathLike) -> tuple[Header, dict[str, Tensor]]:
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
    tensors |= {name: torch.view_as_complex(tensors[name]) for name in header["complex"]}
    return header, tensors


def _check_version(path: PathLike, version: str | None) -> None:
    if version is None:
        raise CheckpointError(f"{path} is a safetensors file, but tnlib.save did not write it")
    if version not in _FORMATS:
        raise CheckpointError(f"{path} has format {version:.20}, which is too new; upgrade tnlib")
