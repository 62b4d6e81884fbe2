"""Saving and loading models."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict

import torch
from torch import Tensor, nn

from tnlib.arguments import arguments_of
from tnlib.checkpoint import architecture, attachments, files
from tnlib.checkpoint.architecture import difference, outline, saved_arguments
from tnlib.checkpoint.attachments import copy_of, named_modules, plain
from tnlib.checkpoint.files import Header, Json, PathLike, decode, encode
from tnlib.devices import DeviceLike, usable
from tnlib.embeddings import Channels, FittedEmbedding, Legendre, PerInput
from tnlib.errors import CheckpointError
from tnlib.graph import TensorNetwork
from tnlib.models import Ensemble, LowRankConv2d, LowRankLinear, MPOLinear
from tnlib.models.embedded import as_whole
from tnlib.models.pruned_inputs import TABLE
from tnlib.provenance import Provenance, provenance_of, update_provenance
from tnlib.rpn.head import SIZES

State = Mapping[str, Tensor]
_TRAINING_PREFIX = "training/"  # Of the tensors that fit keeps beside the model's.
_TENSORIZED = {"tensorized": MPOLinear, "low_rank": LowRankLinear, "low_rank_conv": LowRankConv2d}
_OF_FORMAT_2 = (
    Channels,
    Ensemble,
    FittedEmbedding,
    Legendre,
    LowRankConv2d,
    LowRankLinear,
    PerInput,
)
_NO_PROVENANCE = {"": {"seen": {"is_partial": True}}}  # Older files say nothing of their training.


def save(model: nn.Module, path: PathLike) -> None:
    """Write a module to a file; see ``tnlib.save``."""
    files.write(path, _header(model), model_state(model.state_dict()))


def save_run(model: nn.Module, path: PathLike, state: object) -> None:
    """Like ``save``, with the state that ``fit`` needs to go on."""
    tensors = model_state(model.state_dict())

    def store(value: object) -> Json:
        if not isinstance(value, Tensor):
            kind = type(value).__name__
            raise TypeError(f"a checkpoint cannot hold the {kind} in this optimizer or scheduler")
        name = f"{_TRAINING_PREFIX}{len(tensors)}"
        tensors[name] = value
        return {"tensor": name}

    files.write(path, {**_header(model), "training": encode(state, store)}, tensors)


def read_run(path: PathLike) -> tuple[Header, dict[str, Tensor], Json]:
    """Return the header, the model's tensors and the state of a file from ``save_run``."""
    header, tensors = files.read(path)
    if "training" not in header:
        raise CheckpointError(f"{path} is a model, but no checkpoint of fit; use tnlib.load")
    state = decode(header["training"], lambda value: tensors[value["tensor"]])
    return header, model_state(tensors), state


def load(path: PathLike, device: DeviceLike = None, *, into: nn.Module | None = None) -> nn.Module:
    """Return the module in a file; see ``tnlib.load``."""
    target = None if device is None else usable(device)
    header, tensors = files.read(path)
    state = model_state(tensors)
    if into is not None:
        model = fill(path, into, state, header)
    elif header.get("architecture") is None:
        raise CheckpointError(
            f"{path} holds the weights of a {header.get('class')}, which tnlib cannot build "
            f"because it has {header.get('reason')}; build it, and call load(path, into=model)"
        )
    else:
        with refusing(f"{path} describes no valid model"):
            model = _blank(header)
            _load_state(model, state, assign=True)
            _finish(model, header)
    attachments.recompute_weights(model if target is None else model.to(target))
    return model.eval()


def model_state(tensors: State) -> dict[str, Tensor]:
    """Return the tensors that belong to the model, named as if none of it were compiled."""
    return {plain(name): t for name, t in tensors.items() if not name.startswith(_TRAINING_PREFIX)}


def first_difference(header: Header, model: nn.Module, ignored: Collection[str] = ()) -> str | None:
    """Name the first difference between the architectures of a file and a model, if there is one."""
    saved = header.get("outline") or (header.get("architecture") and outline(_blank(header)))
    return difference(saved, outline(model), ignored) if saved else None


def fill(path: PathLike, model: nn.Module, state: State, header: Header | None = None) -> nn.Module:
    """Load a state dict whole or not at all, by trying it on a copy first.

    With the file's header, the model is checked against that, and takes its attachments.
    """
    for target in (copy_of(model), model):
        with refusing(f"{path} does not fit this model"):
            if header is not None:
                _prepare(target, header)
            _load_state(target, state)
            if header is not None:
                _finish(target, header)
    return model


@contextmanager
def refusing(cause: str) -> Iterator[None]:
    """A header may hold anything, so building from it may raise anything."""
    try:
        yield
    except Exception as error:
        raise CheckpointError(f"{cause}: {' '.join(str(error).split()):.500}") from error


def _header(model: nn.Module) -> Header:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    modules, entries = named_modules(model), outline(model)
    known = [(name, provenance_of(module)) for name, module in modules]
    header: Header = {
        "class": entries[""]["class"],
        "outline": entries,
        **{
            key: {name: saved_arguments(it) for name, it in modules if name and type(it) is kind}
            for key, kind in _TENSORIZED.items()
        },
        "reparametrized": attachments.reparametrizations(model),
        "tied": attachments.ties(model),
        "frozen": [plain(name) for name, p in model.named_parameters() if not p.requires_grad],
        "provenance": {name: asdict(facts) for name, facts in known if facts != Provenance()},
    }
    reasons = [f"the hook {hook}" for entry in entries.values() for hook in entry["hooks"]]
    is_new = any(isinstance(it, _OF_FORMAT_2) for _, it in modules) or any(
        key.rpartition(".")[2] in (TABLE, SIZES) for key in model.state_dict()
    )
    # A reader of format 1 would drop the first three without a word, and knows nothing of the last.
    header["format"] = 2 if reasons or header["tied"] or header["reparametrized"] or is_new else 1
    try:
        header["architecture"] = architecture.describe(model)
        _load_state(_blank(header), model_state(model.state_dict()), assign=True)
    except architecture.Undescribable as error:
        reasons = [str(error)]
    except (RuntimeError, ValueError, LookupError):
        reasons = ["parts that were changed after it was built"]
    return {**header, "architecture": None, "reason": reasons[0]} if reasons else header


def _blank(header: Header) -> nn.Module:
    """Build on the meta device, where declared sizes cost nothing until tensors confirm them."""
    with torch.device("meta"):
        model = architecture.build(header["architecture"])
        attachments.reparametrize(model, header.get("reparametrized", []))
    return model


def _load_state(model: nn.Module, state: State, assign: bool = False) -> None:
    for names in attachments.ties(model):
        tensors = [state[name] for name in names if name in state]
        if not all(torch.equal(tensors[0], other) for other in tensors[1:]):
            raise ValueError(f"{' and '.join(names)} are tied in the model, but differ in the file")
    model.load_state_dict(as_whole(model, attachments.in_own_names(model, state)), assign=assign)


def _prepare(model: nn.Module, header: Header) -> None:
    """Change a model's structure as the saved one's was changed after it was built."""
    for key, kind in _TENSORIZED.items():
        for name, arguments in header.get(key, {}).items():
            _tensorize(model, plain(name), kind, arguments)
    attachments.reparametrize(model, header.get("reparametrized", []))
    if found := first_difference(header, model, architecture.ADAPTABLE):
        raise ValueError(found)
    modules = dict(named_modules(model))
    for full in header.get("frozen", []):
        path, _, name = plain(full).rpartition(".")
        owner = modules[path]  # Only its other packing may have a parameter of this name.
        if isinstance(owner, TensorNetwork) and name not in dict(owner.named_parameters()):
            (owner.unpack if owner.packed else owner.pack)()


def _tensorize(model: nn.Module, name: str, kind: type[nn.Module], arguments: Header) -> None:
    """Put a blank layer in the place of the one that it was made from, if the model has that."""
    old = dict(named_modules(model)).get(name)
    if old is None or isinstance(old, TensorNetwork) or "weight" not in old._parameters:
        return
    weight = old.get_parameter("weight")
    if kind is LowRankConv2d:
        own = arguments_of(old) if isinstance(old, nn.Conv2d) else {}
        wanted = {key: tuple(it) if isinstance(it, list) else it for key, it in arguments.items()}
        wanted |= {"groups": 1, "padding_mode": "zeros"}
        fits = all(own.get(key) == it for key, it in wanted.items() if key != "rank")
    else:  # GPT-2's Conv1D stores its weight the other way round.
        sizes = arguments["out_features"], arguments["in_features"]
        is_linear = isinstance(old, nn.Linear) and weight.shape == sizes
        fits = is_linear or (hasattr(old, "nf") and weight.shape == sizes[::-1])
    if fits:
        new = kind(**{**arguments, "rank": 1}).to(weight)
        attachments.take_hooks(new, old)
        model.set_submodule(name, new)


def _finish(model: nn.Module, header: Header) -> None:
    """Restore what a state dict does not hold."""
    for names in header.get("tied", []):
        attachments.tie(model, names)
    frozen = set(map(plain, header["frozen"]))
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if plain(name) in frozen:
            parameter.requires_grad_(False)
    known, blank = header.get("provenance", _NO_PROVENANCE), asdict(Provenance())
    for name, module in reversed(named_modules(model)):  # A wrapper has the last word.
        facts = {key: known.get(name, {}).get(key, value) for key, value in blank.items()}
        if facts != asdict(provenance_of(module)):
            update_provenance(module, **facts)
