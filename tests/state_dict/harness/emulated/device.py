# Copyright 2026 The Accelerate state-dict fork authors.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
#
# Unless required by applicable law or agreed to in writing, software
# distributed under the License is distributed on an "AS IS" BASIS,
# WITHOUT WARRANTIES OR CONDITIONS OF ANY KIND, either express or implied.
# See the License for the specific language governing permissions and
# limitations under the License.
"""
The device "emu": torch's spare device type, over host memory. Each operation runs on CPU tensors that share that memory.
As on a GPU, mixing devices is an error, memory can run out, and a copy to or from pinned memory can be queued.
"""

import contextlib
import dataclasses
import math
import types
import weakref

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from . import stream


@dataclasses.dataclass
class Memory:
    allocated: int = 0
    peak: int = 0
    limit: float = math.inf
    # Whether anything has been freed since `empty_cache`. A GPU's allocator would still hold that memory.
    has_cache: bool = False

    def take(self, nbytes):
        if self.allocated + nbytes > self.limit:
            raise torch.OutOfMemoryError(f"emu out of memory. Tried to allocate {nbytes} bytes.")
        self.allocated += nbytes
        self.peak = max(self.peak, self.allocated)

    def free(self, nbytes):
        self.allocated -= nbytes
        self.has_cache = True


memory = Memory()
_generator = torch.Generator()
_pinned = weakref.WeakSet()

_module = types.ModuleType("torch.emu")
vars(_module).update(
    Event=stream.Event,
    Stream=stream.Stream,
    current_stream=stream.Stream,
    synchronize=stream.synchronize,
    stream=contextlib.nullcontext,
    device=contextlib.nullcontext,
    set_device=lambda device: None,
    current_device=lambda: 0,
    device_count=lambda: 1,
    is_available=lambda: True,
    is_initialized=lambda: True,
    _is_in_bad_fork=lambda: False,
    get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
    is_bf16_supported=lambda: True,
    default_generators=(_generator,),
    manual_seed=_generator.manual_seed,
    manual_seed_all=_generator.manual_seed,
    get_rng_state=lambda device=None: _generator.get_state(),
    set_rng_state=lambda state, device=None: _generator.set_state(state),
    empty_cache=lambda: setattr(memory, "has_cache", False),
    memory_allocated=lambda device=None: memory.allocated,
    max_memory_allocated=lambda device=None: memory.peak,
    reset_peak_memory_stats=lambda device=None: setattr(memory, "peak", memory.allocated),
)
_setup_privateuseone_for_python_backend("emu", _module)
DEVICE = torch.device("emu", 0)
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_empty = torch.empty


def on_host(tensor):
    """A CPU tensor on the same memory."""
    if tensor.device.type != DEVICE.type:
        return tensor
    place = tensor.untyped_storage().on_host, tensor.storage_offset(), tensor.shape, tensor.stride()
    return _empty(0, dtype=tensor.dtype, device="cpu").set_(*place)


def _on_device(tensor, into=None):
    """A device tensor that takes over the memory of the CPU tensor `tensor`."""
    held = tensor.untyped_storage()
    memory.take(held.nbytes())
    weakref.finalize(held, memory.free, held.nbytes())
    storage = torch._C._construct_storage_from_data_pointer(held.data_ptr(), DEVICE, held.nbytes())
    storage.on_host = held
    new = torch._C._acc.create_empty_tensor((0,), tensor.dtype) if into is None else into
    place = storage, tensor.storage_offset(), tensor.shape, tensor.stride()
    torch.ops.aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, new, *place)
    return new


def _copy(destination, source, non_blocking=False):
    if non_blocking and destination.is_pinned():
        place, value = destination.data, on_host(source).clone()
        stream.enqueue(lambda: place.copy_(value))
        return destination
    if non_blocking and source.is_pinned():
        stream.enqueue(stream.guard(source, "Pinned memory"))
    elif destination.is_cpu or (source.is_cpu and not non_blocking):
        stream.synchronize()
    on_host(destination).copy_(on_host(source))
    return destination


def _to_copy(tensor, dtype=None, device=None, non_blocking=False, memory_format=None, **_):
    new = torch.empty_like(tensor, dtype=dtype, device=device, memory_format=memory_format or torch.preserve_format)
    # As on a GPU, a queued copy to the host goes into pinned memory.
    return new.copy_(tensor) if not non_blocking else _copy(_pin(new) if new.is_cpu else new, tensor, True)


def _resize(tensor, shape, **_):
    old, new = on_host(tensor).reshape(-1), _empty(shape, dtype=tensor.dtype, device="cpu")
    new.view(-1)[: len(old)] = old[: new.numel()]
    return _on_device(new, tensor)


def _check_devices(op, args, tensors):
    name = op._schema.name
    if name.startswith("aten::_fused_"):
        # Fused optimizers read even their step counts on the device.
        mixed = any(isinstance(leaf, torch.Tensor) and leaf.is_cpu for leaf in tree_leaves(args))
    else:
        mixed = not name.startswith("aten::index") and any(tensor.is_cpu and tensor.ndim for tensor in tensors)
    if mixed:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found emu:0 and cpu, in {op}")


def _run_on_host(op, *args, **kwargs):
    name = op._schema.name.removeprefix("aten::")
    if name == "_copy_from":
        return _copy(args[1], args[0], *args[2:])
    if name == "resize_":
        return _resize(*args, **kwargs)
    if op.is_view or name in ("set_", "is_set_to"):
        # These touch no data.
        return op.redispatch(_CPU_KERNEL, *args, **kwargs)
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    _check_devices(op, args, tensors)
    if name in ("_local_scalar_dense", "equal"):
        stream.synchronize()
    aliases = {id(tensor): on_host(tensor) for tensor in tensors}
    originals = {id(aliases[id(tensor)]): tensor for tensor in tensors}

    def down(value):
        return torch.device("cpu") if isinstance(value, torch.device) else aliases.get(id(value), value)

    def up(value):
        if not isinstance(value, torch.Tensor):
            return value
        return originals[id(value)] if id(value) in originals else _on_device(value)

    args, kwargs = tree_map(down, (args, kwargs))
    if any(argument.name == "generator" and argument.kwarg_only for argument in op._schema.arguments):
        kwargs["generator"] = kwargs.get("generator") or _generator
    result = op(*args, **kwargs)
    for tensor in tensors:
        # An `out=` that was resized.
        if tensor.shape != aliases[id(tensor)].shape:
            _on_device(aliases[id(tensor)], tensor)
    return tree_map(up, result)


_every_op, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_every_op.fallback(_run_on_host, "PrivateUse1")
_aten.impl("copy_", _copy, "PrivateUse1")
_aten.impl("_to_copy", _to_copy, "PrivateUse1")
# As with CUDA, `tensor.data = ...` may change the device.
_aten.impl("_has_compatible_shallow_copy_type", lambda tensor, other: True, "PrivateUse1")


# A device that is written in Python has no allocator in C++, and torch crashes where it asks for one. The rest of this
# file replaces the functions that would.
def _pin(tensor):
    _pinned.add(tensor.untyped_storage())
    return tensor


def _maybe_pinned(*args, pin_memory=False, **kwargs):
    return _pin(_empty(*args, **kwargs)) if pin_memory else _empty(*args, **kwargs)


def _for_storages(name):
    """Replaces a method of storages, for those of this device."""
    usual = getattr(torch.UntypedStorage, name)

    def replace(own):
        def method(storage, *args):
            return (own if storage.device.type == DEVICE.type else usual)(storage, *args)

        setattr(torch.UntypedStorage, name, method)
        return own

    return replace


@_for_storages("clone")
def _clone_storage(storage):
    return _on_device(_empty(0, dtype=torch.uint8, device="cpu").set_(storage.on_host).clone()).untyped_storage()


@_for_storages("resize_")
def _resize_storage(storage, nbytes):
    if nbytes > storage.on_host.nbytes():
        raise NotImplementedError("The emulated device cannot grow a storage.")
    # FSDP frees its gathered parameters by resizing them to nothing. Here they keep their memory, filled with NaNs.
    storage.is_freed = nbytes == 0
    if storage.is_freed:
        storage.on_host.fill_(255)
    return storage


@_for_storages("size")
@_for_storages("nbytes")
def _storage_bytes(storage):
    return 0 if vars(storage).get("is_freed") else storage.on_host.nbytes()


torch.empty = _maybe_pinned
torch.Tensor.pin_memory = lambda tensor, device=None: _pin(tensor.detach().clone())
torch.Tensor.is_pinned = lambda tensor, device=None: tensor.is_cpu and tensor.untyped_storage() in _pinned
torch.Tensor.record_stream = lambda tensor, stream: None
torch.accelerator.empty_cache, torch.accelerator.current_stream = _module.empty_cache, _module.current_stream
# A backward pass on the device would otherwise run in a thread of its own, which needs its streams.
torch.autograd.set_multithreading_enabled(False)
