"""A stand-in for Apple's device, which computes on the CPU but keeps to that device's rules.

Torch's core takes its tensors for meta ones, and Python code sees "mps".
"""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

APPLE, _META = torch.device("mps", 0), torch.device("meta")
_TAKE_BOTH = ("copy_", "_has_compatible_shallow_copy_type")
_TAKE_INDICES = ("index", "index_put", "index_put_", "_index_put_impl_")


class Remote(torch.Tensor):
    device, is_meta, is_mps = APPLE, False, True
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, real):
        assert real.dtype not in (torch.float64, torch.complex128), "mps has no doubles"
        assert real.ndim <= 16, "mps has at most 16 axes"
        layout = real.shape, real.stride(), real.storage_offset()
        made = cls._make_wrapper_subclass(cls, *layout, dtype=real.dtype, device=_META)
        made.held = real
        return made

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return _run(function, args, kwargs or {})

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, force=False):
        assert force, "a device's tensor is no array"
        return self.detach().cpu().numpy(force=True)


def _run(function, args, kwargs):
    name = function.overloadpacket.__name__
    tensors = [it for it in tree_leaves((args, kwargs)) if isinstance(it, torch.Tensor)]
    assert not any(it.is_meta for it in tensors), f"{name} got a tensor without values"
    takes_remote = any(isinstance(it, Remote) for it in tensors)
    gives_remote = kwargs["device"] == _META if kwargs.get("device") else takes_remote
    if not (takes_remote or gives_remote):
        return function(*args, **kwargs)
    if name not in _TAKE_BOTH:
        own = (
            args[:1] + args[2:3]
            if name in _TAKE_INDICES and isinstance(args[0], Remote)
            else tensors
        )
        strays = [it for it in own if not isinstance(it, Remote) and it.ndim]
        assert not (takes_remote and strays), f"{name} got tensors on two devices"
    assert not (gives_remote and kwargs.get("generator")), f"{name} got the CPU's generator"
    assert not (name.endswith("norm") and tensors[0].is_complex()), "mps has no complex norm"
    assert not (name == "grid_sampler_2d" and args[3] == 1), "mps has no border padding"
    plain, options = tree_map_only(Remote, lambda it: it.held, (args, kwargs))
    if options.get("device"):
        options["device"] = torch.device("cpu")
    result = function(*plain, **options)
    if name == "copy_":
        return args[0]
    if not gives_remote:
        return result
    result = tree_map_only(torch.Tensor, Remote, result)
    return return_and_correct_aliasing(function, args, kwargs, result)


class _Operations(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return _run(function, args, kwargs or {})


def _renamed(value):
    is_apple = isinstance(value, str | torch.device) and str(value).startswith("mps")
    return _META if is_apple else value


def _index(value):
    return torch.tensor(value, dtype=torch.int64, device="cpu") if type(value) is list else value


class _Names(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.device:
            return function(*args, **kwargs or {})
        args, kwargs = [*map(_renamed, args)], tree_map(_renamed, kwargs or {})
        # Torch would make meta tensors of lists and numbers, out of the other mode's sight.
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            args[1] = tuple(map(_index, args[1])) if type(args[1]) is tuple else _index(args[1])
        if function is torch.Tensor.__setitem__ and isinstance(args[2], int | float):
            args[2] = torch.tensor(args[2], dtype=args[0].dtype, device="cpu")
        if function is torch.Tensor.new_tensor and isinstance(args[0], Remote):
            function, kwargs = torch.tensor, {"dtype": args.pop(0).dtype, "device": _META, **kwargs}
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") == _META:
            return function(*args, **{**kwargs, "device": "cpu"}).to(_META)
        return function(*args, **kwargs)


@contextmanager
def apple():
    """Meanwhile, "mps" is a device."""
    with _Operations(), _Names():
        yield
