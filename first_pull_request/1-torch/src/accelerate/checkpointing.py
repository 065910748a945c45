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
"""Gets and loads the state of each kind of object, on one process, DDP, FSDP1 and FSDP2."""

# splice instead of: import random
import copy
import hashlib
import pickle
import random
from collections import OrderedDict
from collections.abc import Mapping

# splice below: from torch.amp import GradScaler
from torch.utils._pytree import keystr, tree_leaves_with_path, tree_map, tree_map_only, tree_map_with_path

# splice nothing
from .utils import (
    # splice below: WEIGHTS_NAME,
    DistributedType,
    LoadResult,
    RNGState,
    broadcast_object_list,
    gather_object,
    # splice below: get_torch_accelerator_backend,
    is_compiled_module,
    # splice nothing
)

# splice below: )
from .utils.fsdp_utils import fsdp1_full_state_dict_type, fsdp1_original_shapes

# splice below: from .logging import get_logger
from .optimizer import AcceleratedOptimizer
from .scheduler import AcceleratedScheduler


# splice at the end
class _All:
    def __repr__(self):
        return "ALL"


# The default target. It is not `None`, which is what `accelerator.scaler` is without fp16.
ALL = _All()
# The key under which a state describes itself. Entries that are only written or refused here are reserved for later.
HEADER = "_accelerate"
FORMAT_VERSION = 1
_PLAIN_TYPES = (bool, int, float, str, type(None))


class _FailTogether:
    """Raises the error of any process on all of them, so that none is left waiting. The body must not communicate."""

    def __enter__(self):
        pass

    def __exit__(self, error_type, error, traceback):
        if error is not None and not isinstance(error, Exception):
            return
        shared_type = error_type if error_type in (ValueError, TypeError, NotImplementedError) else RuntimeError
        reports = gather_object([None if error is None else (shared_type, str(error))])
        for index, report in enumerate(reports):
            if report is not None and error is None:
                raise report[0](f"On process {index}: {report[1]}")


def _key(*path) -> str:
    return "/".join(map(str, path))


def _unwrap(model):
    """Unlike `extract_model_from_parallel`, this keeps FSDP1's wrapper, which gathers the parameters."""
    if is_compiled_module(model):
        return _unwrap(model._orig_mod)
    is_parallel = isinstance(model, (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel))
    return _unwrap(model.module) if is_parallel else model


def _bare_name(name: str) -> str:
    wrappers = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
    return ".".join(part for part in name.split(".") if part not in wrappers)


def _is_dtensor(value) -> bool:
    return isinstance(value, torch.Tensor) and hasattr(value, "device_mesh")


def _require_supported(state, name: str, allow_dtensors: bool = False):
    """Refuses what could not be copied or put together as it is, such as quantized and offloaded weights."""
    for path, value in tree_leaves_with_path(state):
        # On a smaller mesh, other processes may have other values under the same name, as pipeline stages do.
        if allow_dtensors and _is_dtensor(value) and value.device_mesh.size() == PartialState().num_processes:
            if all(type(placement).__name__ in ("Shard", "Replicate") for placement in value.placements):
                value = value.to_local()
        if isinstance(value, torch.Tensor):
            is_dense = value.layout == torch.strided and not (value.is_meta or value.is_quantized)
            if not is_dense or type(value) not in (torch.Tensor, torch.nn.Parameter):
                raise NotImplementedError(f"{name}{keystr(path)} must be a plain, dense tensor that has data.")
        elif isinstance(value, (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)):
            raise NotImplementedError(f"{name}{keystr(path)} is a `{type(value).__name__}`, and should be its state.")


def _copy(value, keep: bool = True):
    """Copies `value` to the CPU, or returns `None` if this process only helps to gather it."""
    if _is_dtensor(value):
        value = value.detach().to(value.device_mesh.device_type).full_tensor()
    if not keep:
        return None
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    # Schedulers that compute with NumPy leave its floats in the state, which `torch.load` refuses by default.
    return float(value) if isinstance(value, np.float64) else copy.deepcopy(value)


def _checksum(state) -> str:
    digest = hashlib.sha256()
    for path, value in tree_leaves_with_path(state):
        if isinstance(value, torch.Tensor):
            digest.update(_copy(value).view(-1).view(torch.uint8).numpy())
            value = (value.shape, value.dtype)
        digest.update(pickle.dumps((keystr(path), value)))
    return digest.hexdigest()


class _Sender:
    """Sends large tensors from the main process one at a time, so that no device needs room for all of them."""

    def __init__(self, accelerator, map_location: torch.device):
        self.accelerator, self.map_location, self.tensors = accelerator, map_location, []

    def hold_back(self, tensor):
        """Returns a meta tensor to send in place of `tensor`. Small tensors are sent as they are."""
        # Pickle cannot restore tensors of every dtype. Step counts and random states have these.
        if tensor.numel() <= 8192 and tensor.dtype in (torch.uint8, torch.int64, torch.float32, torch.float64):
            return _copy(tensor)
        placeholder = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        placeholder.position = len(self.tensors)
        self.tensors.append(tensor)
        return placeholder

    def receive(self, value, like=None):
        """Returns the data of `value`, on the CPU or sharded as the DTensor `like` is. This is a collective."""
        if isinstance(value, torch.Tensor) and value.is_meta:
            is_shared = self.accelerator.num_processes > 1
            buffer = torch.empty_like(value, device=self.accelerator.device if is_shared else "cpu")
            if self.accelerator.is_main_process:
                buffer.copy_(self.tensors[value.position].detach())
            if is_shared:
                torch.distributed.broadcast(buffer.view(-1).view(torch.uint8), src=0)
            value = buffer
        if not isinstance(value, torch.Tensor):
            return value
        if _is_dtensor(like) and value.shape == like.shape:
            from torch.distributed.tensor import distribute_tensor

            return distribute_tensor(value, like.device_mesh, like.placements).to(like.device)
        return value.cpu()


class _Target:
    """
    An object whose state is taken or loaded. This class serves custom objects, and its subclasses the other kinds.

    `__init__` refuses what is not supported, and `check` a saved state that does not fit. Neither changes the object.
    Only `get` and `load` communicate.
    """

    load_order = 2

    def __init__(self, accelerator, obj, path: tuple, models: list):
        self.accelerator, self.obj, self.path = accelerator, obj, path
        # The models in the same call.
        self.models = models
        self.name = _key(*path) or type(obj).__name__
        # What the processes must agree on for their collectives to match, and for one copy of the state to do for all.
        self.layout = self.replicated = None
        self.inspect()

    def inspect(self):
        self.live = self.replicated = self.obj.state_dict()
        _require_supported(self.live, self.name)

    def get(self):
        return tree_map(self.copy, self.live)

    def copy(self, value):
        return _copy(value, keep=self.accelerator.is_main_process)

    def check(self, saved, result: LoadResult):
        if isinstance(saved, Mapping) and (HEADER in saved or {"num_processes", "process_0"} <= saved.keys()):
            raise NotImplementedError(f"{self.name}: this is not what the object's own `state_dict` returns.")

    def load(self, saved, sender: _Sender):
        live = {path: value for path, value in tree_leaves_with_path(self.live) if isinstance(value, torch.Tensor)}

        def place(path, value):
            if isinstance(value, torch.Tensor):
                return sender.receive(value).to(live[path].device if path in live else sender.map_location)
            return value

        saved = tree_map_with_path(place, saved)
        with _FailTogether():
            self.obj.load_state_dict(saved)

    def compare_keys(self, live, saved, result: LoadResult, *path):
        result.missing_keys += [_key(*self.path, *path, key) for key in live if key not in saved]
        result.unexpected_keys += [_key(*self.path, *path, key) for key in saved if key not in live]

    def require_shape(self, saved, shape, *path):
        found = tuple(saved.shape) if isinstance(saved, torch.Tensor) else type(saved).__name__
        if found != tuple(shape):
            raise ValueError(f"{_key(*self.path, *path)} should have the shape {tuple(shape)}, and is {found}.")

    def skip(self, result: LoadResult, reason: str, *path):
        result.skipped_keys.append(_key(*self.path, *path))
        logger.warning(f"{_key(self.name, *path)} was not loaded: {reason}")


class _Value(_Target):
    """A bool, number, string or `None`. The saved one comes back in `LoadResult.values`."""

    def inspect(self):
        self.live = self.obj

    def check(self, saved, result):
        if isinstance(saved, _PLAIN_TYPES):
            result.values[self.path[0]] = saved
        elif self.obj is None:
            self.skip(result, "this run has `None` in its place.")
        else:
            raise ValueError(f"{self.name} should be a bool, number or string, and is a `{type(saved).__name__}`.")

    def load(self, saved, sender):
        pass


class _Attributes(_Target):
    """A scheduler or a scaler, whose state is a dict of its attributes."""

    def inspect(self):
        # Some schedulers list their functions too. The object that is loaded has its own.
        self.live = {key: value for key, value in self.obj.state_dict().items() if not callable(value)}
        _require_supported(self.live, self.name)
        self.replicated = self.live

    def check(self, saved, result):
        # Private attributes come and go with the releases of torch, and other libraries add attributes as they step.
        is_torch = type(getattr(self.obj, "scheduler", self.obj)).__module__.startswith("torch.")
        live = [key for key in self.live if not key.startswith("_")]
        found = [key for key in saved if key in live or (is_torch and not str(key).startswith("_"))]
        self.compare_keys(live, found, result)
        for key in {"base_lrs", "_schedulers"} & self.live.keys() & saved.keys():
            if len(saved[key]) != len(self.live[key]):
                raise ValueError(f"{self.name} has {len(self.live[key])} `{key}`, and the state {len(saved[key])}.")

    def load(self, saved, sender):
        saved = {key: tree_map(sender.receive, value) for key, value in saved.items() if key != HEADER}
        self.obj.load_state_dict({**self.live, **saved})


class _Random(_Target):
    """The global random generators. Each process has an entry of its own."""

    # Last, since loading the other objects may draw random numbers.
    load_order = 3

    def inspect(self):
        self.device = self.accelerator.device
        self.backend = torch.get_device_module(self.device)
        self.devices = [] if self.device.type == "cpu" else [self.device]
        if self.devices and self.accelerator.num_processes == 1:
            # One process may spread its model over all devices.
            count, first = self.backend.device_count(), self.device.index or 0
            self.devices = [torch.device(self.device.type, (first + i) % count) for i in range(count)]

    def get(self):
        entry = {
            "python": random.getstate(),
            "numpy": tree_map_only(np.ndarray, np.ndarray.tolist, np.random.get_state(legacy=False)),
            "torch": torch.get_rng_state(),
            "device_type": self.device.type,
            "devices": [self.backend.get_rng_state(device) for device in self.devices],
        }
        entries = gather_object([entry])
        return {"num_processes": len(entries), **{f"process_{i}": entry for i, entry in enumerate(entries)}}

    def check(self, saved, result):
        if "process_0" not in saved or "python" not in saved["process_0"]:
            raise ValueError(f"{self.name}: this is not the state of the global random generators.")
        setup = saved["num_processes"], saved["process_0"]["device_type"]
        self.fits = setup == (self.accelerator.num_processes, self.device.type)
        if not self.fits:
            self.skip(result, f"it is for {setup[0]} processes on {setup[1]}.")

    def load(self, saved, sender):
        if self.fits:
            entry = saved[f"process_{self.accelerator.process_index}"]
            random.setstate(entry["python"])
            np.random.set_state(entry["numpy"])
            torch.set_rng_state(entry["torch"])
            for device, state in zip(self.devices, entry["devices"]):
                self.backend.set_rng_state(state, device)


class _Model(_Target):
    """A model on one process, or under DDP or FSDP2."""

    load_order = 0

    def inspect(self):
        self.module = _unwrap(self.obj)
        self.remember(self.module.state_dict(keep_vars=True))
        _require_supported(self.live, self.name, allow_dtensors=True)
        self.layout = list(self.shapes.items())
        self.replicated = [param for param in self.module.parameters() if not _is_dtensor(param)]

    def remember(self, state):
        self.keys = {_bare_name(key): key for key in state}
        self.live = {name: state[key] for name, key in self.keys.items()}
        weights = {name: value for name, value in self.live.items() if not name.endswith("_extra_state")}
        self.shapes = {name: value.shape for name, value in weights.items() if isinstance(value, torch.Tensor)}
        self.versions = getattr(state, "_metadata", None)

    def get(self):
        # Tied weights are copied once, and stay one tensor.
        unique = {id(value): value for value in self.live.values()}
        copies = {key: tree_map(self.copy, value) for key, value in unique.items()}
        return {name: copies[id(value)] for name, value in self.live.items()}

    def check(self, saved, result):
        # What `get_state_dict(model)` returns may have the prefixes of wrappers. `saved` is this process's own copy.
        for key in list(saved):
            saved[_bare_name(str(key))] = saved.pop(key)
        self.compare_keys(self.keys, saved, result)
        for name, shape in self.shapes.items():
            if name in saved:
                self.require_shape(saved[name], shape, name)

    def load(self, saved, sender):
        state = OrderedDict()
        for name, key in self.keys.items():
            if name in saved:
                state[key] = tree_map(lambda value: sender.receive(value, self.live.get(name)), saved[name])
        # Without the versions of the modules, their hooks would take the state for one in an old format.
        state._metadata = self.versions
        self.module.load_state_dict(state, strict=False)


class _FSDP1Model(_Model):
    def inspect(self):
        self.module = _unwrap(self.obj)
        params = dict(self.module.named_parameters())
        _require_supported(params, self.name)
        self.layout = list(params)
        self.replicated = [param for param in params.values() if param in self.module._ignored_params]

    def gather(self):
        with fsdp1_full_state_dict_type(self.module, self.accelerator.device, rank0_only=True):
            self.remember(self.module.state_dict())
        self.keys, self.shapes = broadcast_object_list([self.keys, self.shapes])

    def load(self, saved, sender):
        with fsdp1_full_state_dict_type(self.module, self.accelerator.device, rank0_only=False):
            super().load(saved, sender)


class _Optimizer(_Target):
    """
    An optimizer on one process, or under DDP or FSDP2.

    This does not use `torch.distributed.checkpoint.state_dict`, which steps an optimizer that has no state yet, and
    fails on one process alone if a parameter has never had a gradient.
    """

    load_order = 1
    # These say how the step is computed on this machine, so they are not loaded.
    local_options = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")

    def inspect(self):
        is_prepared = isinstance(self.obj, AcceleratedOptimizer)
        if not is_prepared and self.accelerator.distributed_type in (DistributedType.FSDP, DistributedType.DEEPSPEED):
            raise ValueError(f"{self.name}: pass the optimizer that `accelerator.prepare` has returned.")
        if not self.accelerator.sync_gradients:
            raise NotImplementedError(
                f"{self.name} is in the middle of a gradient accumulation. Wait until `accelerator.sync_gradients`."
            )
        self.optimizer = self.obj.optimizer if is_prepared else self.obj
        # For each parameter group, the tensors that are stepped. For each of those, the parameters in it by name.
        self.groups, self.members = self.find_parameters()
        self.stepped = [tensor for group in self.groups for tensor in group]
        self.names = [[name for tensor in group for name in self.members[tensor]] for group in self.groups]
        self.kind = type(self.optimizer).__name__
        self.mixes_elements = any(name in self.kind for name in ("Adafactor", "LBFGS", "Muon"))
        if hasattr(self.optimizer, "consolidate_state_dict"):
            raise NotImplementedError(f"{self.name}: `{self.kind}` is not supported.")
        self.live = self.optimizer.state_dict()
        if set(self.live) != {"state", "param_groups"} or not set(self.live["state"]) <= set(range(len(self.stepped))):
            raise NotImplementedError(f"{self.name}: `{self.kind}` has state that belongs to no parameter.")
        _require_supported(self.live, self.name, allow_dtensors=True)
        self.inspect_slots()

    def find_parameters(self):
        groups = [group["params"] for group in self.optimizer.param_groups]
        params = [param for group in groups for param in group]
        found = {}
        for model in self.accelerator._models + self.models:
            for name, param in _unwrap(model).named_parameters():
                found.setdefault(param, (model, _bare_name(name)))
        owners = list(dict.fromkeys(found[param][0] for param in params if param in found))
        names = {param: f"_loose.{i}" for i, param in enumerate(param for param in params if param not in found)}
        for param in found.keys() & params:
            model, name = found[param]
            names[param] = f"{owners.index(model)}.{name}" if len(owners) > 1 else name
        self.is_sharded = any(_is_dtensor(param) for param in params)
        return groups, {param: {names[param]: param.shape} for param in params}

    def inspect_slots(self):
        """A slot is one entry of a parameter's state, such as `exp_avg`. A sharded one must match its parameter."""
        self.layout = [self.names]
        compared = {param for model in self.models for param in model.parameters()}
        self.replicated = [param for param in self.stepped if param not in compared and not _is_dtensor(param)]
        for index, slots in sorted(self.live["state"].items()):
            param = self.stepped[index]
            for path, value in tree_leaves_with_path(slots):
                if _is_dtensor(value) or (_is_dtensor(param) and getattr(value, "ndim", 0)):
                    self.layout.append((index, keystr(path)))
                    if not (_is_dtensor(value) and value.shape == param.shape):
                        raise NotImplementedError(f"{self.name}: `{self.kind}` cannot gather {keystr(path)}.")

    def gather_slots(self):
        states = sorted(self.live["state"].items())
        return {next(iter(self.members[self.stepped[i]])): tree_map(self.copy, slots) for i, slots in states}

    def get(self):
        state = {name: slots for name, slots in self.gather_slots().items() if slots}
        groups = [{**group, "params": names} for group, names in zip(self.live["param_groups"], self.names)]
        return {"state": state, "param_groups": tree_map(_copy, groups)}

    def check(self, saved, result):
        if unknown := [key for key in saved if key not in (HEADER, "state", "param_groups")]:
            raise NotImplementedError(f"{self.name}: the entries {unknown} are not supported.")
        if "state" not in saved or len(saved.get("param_groups", ())) != len(self.groups):
            raise ValueError(f"{self.name} needs `state`, and `param_groups` with {len(self.groups)} groups.")
        group_of = {name: i for i, group in enumerate(saved["param_groups"]) for name in group["params"]}
        for i, (live, group) in enumerate(zip(self.live["param_groups"], saved["param_groups"])):
            # Flags differ between implementations of one algorithm, and `initial_lr` comes from a scheduler.
            needed = [key for key, value in live.items() if not isinstance(value, (bool, type(None)))]
            if lacking := [key for key in needed if key not in (*group, *self.local_options, "initial_lr")]:
                raise ValueError(f"{self.name}: the state has no {lacking}, so it is not from a `{self.kind}`.")
            if moved := [name for name in self.names[i] if group_of.get(name, i) != i]:
                raise ValueError(f"{self.name}: {moved} were saved in another parameter group.")
        # Some setups leave frozen parameters out of the optimizer, so those may be on either side alone.
        known = {name for names in self.names for name in names}
        trained = [name for tensor in self.stepped if tensor.requires_grad for name in self.members[tensor]]
        self.missing = [name for name in trained if name not in group_of]
        self.compare_keys(self.missing, [name for name in saved["state"] if name not in known], result, "state")
        # An optimizer with a `step` of its own may have slots of any shape, as long as nothing has to shard them.
        is_torch = type(self.optimizer).step.__module__.startswith("torch.")
        is_elementwise = self.is_sharded or (is_torch and not self.mixes_elements)
        for index, tensor in enumerate(self.stepped):
            for name, shape in self.members[tensor].items():
                slots = saved["state"].get(name, {})
                if slots and (lacking := [key for key in self.live["state"].get(index, {}) if key not in slots]):
                    raise ValueError(f"{self.name}: the state of {name} has no {lacking}.")
                for key, value in slots.items():
                    if is_elementwise and (getattr(value, "ndim", 0) or isinstance(value, Mapping)):
                        self.require_shape(value, shape, "state", name, key)

    def require_elementwise(self):
        """The slots of a flat tensor can only be cut into parameters if they have one plain number for each element."""
        fits = not self.mixes_elements
        for index, slots in self.live["state"].items():
            for value in slots.values():
                if isinstance(value, Mapping) or getattr(value, "ndim", 0):
                    fits &= getattr(value, "shape", None) == self.stepped[index].shape and value.is_floating_point()
        if not fits:
            raise NotImplementedError(f"{self.name}: the state of `{self.kind}` cannot be split by parameter.")

    def require_alike(self, saved):
        """The parameters in one flat tensor have one step count, and either all have a slot or none has."""
        for members in self.members.values():
            states = [saved["state"].get(name, {}) for name in members]
            kinds = {(frozenset(slots), float(slots.get("step", 0))) for slots in states}
            if len(kinds) > 1 or members.keys() & self.missing:
                raise ValueError(f"{self.name}: {list(members)} are stepped as one, and need states of the same step.")

    def options(self, saved, sender):
        groups = []
        for live, group in zip(self.live["param_groups"], tree_map(sender.receive, saved["param_groups"])):
            options = {key: value for key, value in group.items() if key not in self.local_options}
            for key, value in options.items():
                if isinstance(live.get(key), torch.Tensor):
                    options[key] = torch.as_tensor(value).to(live[key])
            groups.append({**live, **options})
        return groups

    def load(self, saved, sender):
        state = {}
        for index, param in enumerate(self.stepped):
            (name,) = self.members[param]
            if name in saved["state"]:
                state[index] = tree_map(lambda value: sender.receive(value, param), saved["state"][name])
            elif name in self.missing and index in self.live["state"]:
                state[index] = self.live["state"][index]
        self.optimizer.load_state_dict({"state": state, "param_groups": self.options(saved, sender)})
        self.optimizer.zero_grad()


class _FSDP1Optimizer(_Optimizer):
    def find_parameters(self):
        groups = [group["params"] for group in self.optimizer.param_groups]
        self.is_sharded = True
        params = [param for group in groups for param in group]
        for model in self.accelerator._models:
            self.module = _unwrap(model)
            shapes = fsdp1_original_shapes(self.module)
            if all(param in shapes for param in params):
                return groups, {p: {_bare_name(name): shape for name, shape in shapes[p].items()} for p in params}
        raise NotImplementedError(f"{self.name}: under FSDP1, all its parameters must be in one prepared model.")

    def inspect_slots(self):
        self.layout = self.names
        if any(is_compiled_module(module) for module in self.module.modules()):
            raise NotImplementedError(f"{self.name}: FSDP1 around compiled modules is not supported.")
        self.require_elementwise()

    def gather_slots(self):
        with fsdp1_full_state_dict_type(self.module, self.accelerator.device, rank0_only=True):
            state = self.module.optim_state_dict(self.module, self.optimizer, group=self.module.process_group)
        return {_bare_name(name): tree_map(_copy, slots) for name, slots in state.get("state", {}).items()}

    def check(self, saved, result):
        super().check(saved, result)
        self.require_alike(saved)

    def load(self, saved, sender):
        names = [name for group in self.names for name in group if name in saved["state"]]
        state = {name: tree_map(sender.receive, saved["state"][name]) for name in names}
        groups = self.options(saved, sender)
        named = {"state": state, "param_groups": [{"params": names} for names in self.names]}
        with fsdp1_full_state_dict_type(self.module, self.accelerator.device, rank0_only=False):
            state = self.module.optim_state_dict_to_load(self.module, self.optimizer, named)["state"]
        self.optimizer.load_state_dict({"state": state, "param_groups": groups})
        self.optimizer.zero_grad()


def _target_class(accelerator, obj, path: tuple) -> type[_Target]:
    name = _key(*path) or type(obj).__name__
    is_fsdp1 = accelerator.distributed_type == DistributedType.FSDP and not accelerator.is_fsdp2
    if isinstance(obj, torch.nn.Module) and any("bitsandbytes" in type(each).__module__ for each in obj.modules()):
        raise NotImplementedError(f"{name}: models with layers from bitsandbytes are not supported.")
    if isinstance(obj, (torch.nn.Module, torch.optim.Optimizer)):
        if accelerator.distributed_type == DistributedType.DEEPSPEED:
            raise NotImplementedError(f"{name}: models and optimizers are not supported under DeepSpeed.")
        if isinstance(obj, torch.optim.Optimizer):
            return _FSDP1Optimizer if is_fsdp1 else _Optimizer
        if is_fsdp1:
            if any(_unwrap(obj) is _unwrap(model) for model in accelerator._models):
                return _FSDP1Model if hasattr(_unwrap(obj), "_fsdp_wrapped_module") else _Model
            if any(not set(obj.modules()).isdisjoint(model.modules()) for model in accelerator._models):
                raise ValueError(f"{name}: under FSDP1, pass the whole model that `accelerator.prepare` has returned.")
        return _Model
    if isinstance(obj, (AcceleratedScheduler, torch.optim.lr_scheduler.LRScheduler, GradScaler)):
        return _Attributes
    if isinstance(obj, RNGState):
        return _Random
    if isinstance(obj, torch.utils.data.DataLoader):
        raise NotImplementedError(f"{name}: dataloaders are not supported. Use `skip_first_batches` to resume.")
    if hasattr(obj, "state_dict") and hasattr(obj, "load_state_dict") and not isinstance(obj, type):
        return _Target
    if path and isinstance(obj, _PLAIN_TYPES):
        return _Value
    raise TypeError(f"{name}: a `{type(obj).__name__}` has no `state_dict` and `load_state_dict` methods.")


def _prepared(accelerator) -> dict[str, list]:
    prepared = accelerator._models, accelerator._optimizers, accelerator._schedulers, [], accelerator._custom_objects
    return dict(zip(("models", "optimizers", "schedulers", "dataloaders", "custom"), prepared))


def _find_targets(accelerator, obj, call: str) -> list[_Target]:
    """Wraps each object that `obj` stands for, and makes sure that all processes are making the same `call`."""
    if accelerator.distributed_type in (DistributedType.XLA, DistributedType.MEGATRON_LM):
        raise NotImplementedError(f"{call} is not supported with {accelerator.distributed_type.value}.")
    if accelerator.parallelism_config and accelerator.parallelism_config.tp_enabled:
        raise NotImplementedError(f"{call} is not supported with tensor parallelism.")
    with _FailTogether():
        if obj is ALL:
            if accelerator._dataloaders and accelerator.use_stateful_dataloader:
                raise NotImplementedError("Stateful dataloaders are not supported. Name the other objects in a dict.")
            objects = {(key, i): item for key, items in _prepared(accelerator).items() for i, item in enumerate(items)}
            objects.update({("scaler",): accelerator.scaler, ("rng",): RNGState(), ("step",): accelerator.step})
        elif isinstance(obj, Mapping) and not hasattr(obj, "state_dict"):
            objects = {(key,): item for key, item in obj.items()}
        else:
            objects = {(): obj}
        models = [item for item in objects.values() if isinstance(item, torch.nn.Module)]
        for module in (module for model in accelerator._models + models for module in model.modules()):
            # After a forward pass with no backward pass, FSDP2 still holds a gathered copy of the parameters.
            if hasattr(module, "_get_fsdp_state"):
                module.reshard()
        classes = {path: _target_class(accelerator, item, path) for path, item in objects.items()}
        targets = [classes[path](accelerator, item, path, models) for path, item in objects.items()]
    layouts = gather_object([(call, [(target.path, type(target), target.layout) for target in targets])])
    if any(layout != layouts[0] for layout in layouts):
        raise ValueError(f"{call} needs the same arguments, and the same keys and shapes, on all processes.")
    for target in targets:
        if isinstance(target, _FSDP1Model):
            target.gather()
    return targets


def get_accelerator_state_dict(accelerator, obj):
    """Copies the state of `obj` to the main process. See [`~Accelerator.get_state_dict`]."""
    targets = _find_targets(accelerator, obj, "`get_state_dict`")
    with _FailTogether():
        checksums = [_checksum(target.replicated) for target in targets if accelerator.num_processes > 1]
    for target, *values in zip(targets, *gather_object([checksums])):
        if len(set(values)) > 1:
            raise NotImplementedError(f"{target.name} differs between the processes, so each has to save its own.")
    states = {target.path: target.get() for target in targets}
    if not accelerator.is_main_process:
        return {}

    header = {"version": FORMAT_VERSION, "num_processes": accelerator.num_processes}
    if () in states:
        state = states[()]
        # The `load_state_dict` of a custom object would not expect another key.
        if type(targets[0]) is _Target:
            return state
    elif obj is ALL:
        state = {key: [states[key, i] for i in range(len(items))] for key, items in _prepared(accelerator).items()}
        state.update({key: states[key,] for key in ("scaler", "rng", "step")})
        header["optional_keys"] = ["dataloaders"]
    else:
        state = {key: states[key,] for key, item in obj.items() if item is not None}
    return {**state, HEADER: {**state.get(HEADER, {}), **header}}


def _require_known_format(state: Mapping, name: str):
    header = state.get(HEADER, {})
    if header.get("version", FORMAT_VERSION) > FORMAT_VERSION:
        raise ValueError(f"{name} is in format version {header['version']}. Upgrade Accelerate to load it.")
    if unknown := [key for key in ("per_process", "placements") if key in header]:
        raise NotImplementedError(f"{name} has {unknown} in its header, which is not supported.")
    if any(isinstance(part, Mapping) and "save_id" in part.get(HEADER, ()) for part in state.values()):
        raise NotImplementedError(f"{name} is in the sharded form, which is not supported.")


def _read_state(state, into, targets, sender: _Sender) -> bytes:
    """Picks out the state of each target on the main process, and pickles it without its large tensors."""
    if not isinstance(state, Mapping):
        raise TypeError(f"The main process needs a dict from `get_state_dict`, and has a `{type(state).__name__}`.")
    _require_known_format(state, "The state")
    entries = {(key,): entry for key, entry in state.items() if key != HEADER}
    if into is ALL:
        for key in _prepared(sender.accelerator):
            entries.update({(key, i): entry for i, entry in enumerate(entries.pop((key,), ()))})
    sections = {}
    for target in targets:
        entry = entries.pop(target.path, None) if target.path else state
        if isinstance(entry, Mapping):
            _require_known_format(entry, target.name)
        elif entry is not None and type(target) not in (_Target, _Value):
            raise ValueError(f"{target.name}: the state should be a dict, and is a `{type(entry).__name__}`.")
        _require_supported(entry, target.name)
        sections[target.path] = tree_map_only(torch.Tensor, sender.hold_back, entry)
    unexpected = [_key(*path) for path in entries] if into is ALL else []
    return pickle.dumps((sections, unexpected, state.get(HEADER, {})))


def load_accelerator_state_dict(accelerator, state_dict, into, strict: bool, map_location: str | None) -> LoadResult:
    """Loads the main process's `state_dict` on all processes. See [`~Accelerator.load_from_state_dict`]."""
    targets = _find_targets(accelerator, into, f"`load_from_state_dict({strict=}, {map_location=})`")
    if map_location not in (None, "cpu", "on_device"):
        raise TypeError(f"`map_location` must be 'cpu' or 'on_device', not {map_location!r}.")
    on_device = accelerator.num_processes > 1 if map_location is None else map_location == "on_device"
    sender = _Sender(accelerator, accelerator.device if on_device else torch.device("cpu"))

    with _FailTogether():
        message = _read_state(state_dict, into, targets, sender) if accelerator.is_main_process else None
    sections, unexpected, header = pickle.loads(broadcast_object_list([message])[0])
    missing = [_key(*each.path) for each in targets if sections[each.path] is None and each.obj is not None]
    result = LoadResult(missing, unexpected)
    targets = [target for target in targets if sections[target.path] is not None]
    with _FailTogether():
        for target in targets:
            target.check(sections[target.path], result)
        if strict and (result.missing_keys or result.unexpected_keys):
            raise ValueError(f"Missing keys: {result.missing_keys}. Unexpected keys: {result.unexpected_keys}.")

    # Nothing has been changed up to here.
    for target in sorted(targets, key=lambda target: target.load_order):
        target.load(sections[target.path], sender)
    if into is ALL and (step := result.values.pop("step", None)) is not None:
        # The state is from the end of an accumulation, which may have had another length.
        accelerator.step = 0 if step % accelerator.gradient_accumulation_steps else step
    saved_processes = header.get("num_processes")
    has_scheduler = any(isinstance(target.obj, AcceleratedScheduler) for target in targets)
    if has_scheduler and saved_processes not in (None, accelerator.num_processes):
        logger.warning(f"The state is from {saved_processes} processes. A prepared scheduler steps once for each.")
    return result
