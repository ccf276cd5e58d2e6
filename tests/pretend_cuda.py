"""A pretend GPU: real CPU tensors whose storage is tagged as cuda:0, under the rules of CUDA and NCCL.

    with pretend_cuda() as gpu:
        script.train(...)
    assert gpu.counts["up"]

It shows that tensors are where they must be. It knows nothing of kernels, rounding or memory. torch's optimisers run
their fused CPU kernels, and autograd's backward pass is not watched. A gradient is on its parameter's device.
"""

import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

LONE_WORKER = dict(TORCHELASTIC_RUN_ID="pretend", TORCHELASTIC_RESTART_COUNT="0", GROUP_WORLD_SIZE="1")
CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
CONVERSIONS = {"to", "cpu", "cuda"}
INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}  # which take their indices from either device
WAITS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero"}
UNCHECKED = {"copy_", "_has_compatible_shallow_copy_type", "__set__", "view_as", "expand_as"}


class DeviceError(RuntimeError):
    """What a real GPU would have raised."""


def tensors(x):
    return [leaf for leaf in tree_leaves(x) if isinstance(leaf, Tensor)]


class PretendCuda(TorchFunctionMode):
    """`counts` has the transfers "up", the "waits" for the device, and the "collectives"."""

    def __init__(self):
        super().__init__()
        self.storages, self.counts = weakref.WeakSet(), Counter()

    def holds(self, x):
        with torch._C.DisableTorchFunction():
            return x.untyped_storage() in self.storages

    def place(self, result, on_gpu=True):
        for x in tensors(result) if on_gpu else []:
            self.storages.add(x.untyped_storage())
        return result

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            return self.attribute(func, args[0])
        if name in CONVERSIONS:
            return self.convert(name, args[0], args[1:], kwargs)
        given = tensors([args, kwargs])
        on_gpu = any(map(self.holds, given))
        if name in ("numpy", "__array__") and on_gpu:
            raise DeviceError("can't convert cuda:0 device type tensor to numpy")
        if name == "__deepcopy__":
            return self.place(func(*args, **kwargs), on_gpu)
        if name in INDEXING:
            indices = tensors(args[1])
            on_gpu = self.holds(args[0])
            if not on_gpu and any(self.holds(x) and x.ndim for x in indices):
                raise DeviceError(f"{name}: indices on cuda:0 for a tensor on the cpu")
            self.counts["waits"] += on_gpu and any(x.dtype == torch.bool for x in indices)
            given = [args[0], *tensors(args[2:])] if "put" in name else []
        if kwargs.get("device") is not None:
            on_gpu, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", CPU
            if name == "as_tensor" and given:
                return self.convert("to", args[0], [CUDA if on_gpu else CPU], {"dtype": kwargs.get("dtype")})
            self.counts["up"] += on_gpu and name in ("tensor", "as_tensor")
            result = func(*args, **kwargs)
            return self.place(result.clone() if name == "as_tensor" and on_gpu else result, on_gpu)
        if name in UNCHECKED:
            return func(*args, **kwargs)
        if on_gpu and any(x.ndim and not self.holds(x) for x in given):  # a scalar may stay on the CPU
            raise DeviceError(f"{name}: expected all tensors to be on the same device, but found cuda:0 and cpu")
        if on_gpu and name.endswith("_") and name[-2] != "_" and given and not self.holds(given[0]):
            raise DeviceError(f"{name}: cannot write a result from cuda:0 into a tensor on the cpu")
        self.counts["waits"] += on_gpu and name in WAITS
        return self.place(func(*args, **kwargs), on_gpu)

    def attribute(self, getter, x):
        name, on_gpu = getattr(getter.__self__, "__name__", ""), self.holds(x)
        if on_gpu and name in ("device", "is_cpu"):
            return CUDA if name == "device" else False
        return self.place(getter(x), on_gpu and name == "grad")

    def convert(self, name, x, args, kwargs):
        target = kwargs.pop("device", None) or {"cpu": CPU, "cuda": CUDA}.get(name)
        if args and isinstance(args[0], Tensor):
            target, args = CUDA if self.holds(args[0]) else CPU, [args[0].dtype, *args[1:]]
        elif args and isinstance(args[0], str | torch.device):
            target, args = args[0], args[1:]
        on_gpu = self.holds(x) if target is None else torch.device(target).type == "cuda"
        if on_gpu != self.holds(x):
            self.counts["up" if on_gpu else "waits"] += 1
            kwargs["copy"] = True
        return self.place(x.to(CPU, *args, **kwargs), on_gpu)

    def all_reduce(self, x):
        """With one process, the sum is x itself."""
        if not self.holds(x) or not x.is_contiguous():
            raise DeviceError("NCCL: tensors must be CUDA, dense and contiguous")
        self.counts["collectives"] += 1


@contextmanager
def pretend_cuda(nccl=False):
    """Inside, torch has one GPU. With `nccl`, the script believes that it is torchrun's only process."""
    gpu, backends = PretendCuda(), []
    patches = {
        torch.cuda: dict(is_available=lambda: True, device_count=lambda: 1, set_device=lambda device: None),
        # These would ask the real driver.
        torch.optim.Optimizer: {name: lambda self: None for name in vars(torch.optim.Optimizer) if "health" in name},
    }
    if nccl:
        patches[dist] = dict(
            rendezvous=lambda *_, **__: iter([(dist.HashStore(), 0, 1)]),
            init_process_group=lambda backend, **_: backends.append(backend),
            destroy_process_group=backends.clear,
            is_initialized=lambda: any("nccl" in backend for backend in backends),
            get_rank=lambda: 0,
            get_world_size=lambda: 1,
            all_reduce=gpu.all_reduce,
            all_gather_object=lambda values, value: values.__setitem__(0, value),
        )
    with ExitStack() as stack:
        for owner, members in patches.items():
            stack.enter_context(mock.patch.multiple(owner, **members))
        stack.enter_context(mock.patch.dict("os.environ", LONE_WORKER if nccl else {}))
        yield stack.enter_context(gpu)
