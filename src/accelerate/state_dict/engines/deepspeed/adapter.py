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
Where DeepSpeed keeps its state, as of 0.20.3. This is the file to check against a new release of DeepSpeed.

DeepSpeed's public `safe_get_*` and `safe_set_*` will not do: they hang with two parameter groups, are wrong under
`round_robin_gradients`, and cannot set the state of a fresh engine. `geometry/zero.py` draws the layout that is read here.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.util import find_spec
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from deepspeed.moe.sharded_moe import MOELayer
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
from deepspeed.runtime.pipe.engine import PipelineEngine
from deepspeed.runtime.pipe.module import PipelineModule
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer as Stage12
from deepspeed.utils import groups
from torch import nn

from ...geometry.boxes import Shape
from ...geometry.zero import end_to_end, span_in_group, span_of_piece
from ..flat import Member


OLDEST_RELEASE = "0.15.4"
# Where Muon keeps its momentum under ZeRO has changed between releases, and is known from this one on.
OLDEST_MUON_RELEASE = "0.20.3"
MOMENTUM = "momentum_buffer"
# The attributes of an engine that training changes. They are stored under the same names.
COUNTERS = ("global_steps", "global_samples", "skipped_steps", "micro_steps")
STAGE_0 = (FP16_Optimizer, FP16_UnfusedOptimizer)
# `BF16_Optimizer` is ZeRO-1 with fp32 gradients. A ZeRO-3 engine with no optimizer has a `DeepSpeedZeRoOffload` instead.
WRAPPERS = (*STAGE_0, Stage12, BF16_Optimizer, Stage3, DeepSpeedZeRoOffload)

# An `engine.optimizer`: one of `WRAPPERS`, or at stage 0 in fp32 the torch optimizer itself, or `None`. The wrappers have
# no common interface and no annotations.
Outer: TypeAlias = Any
# A parameter that may have the `ds_*` attributes that ZeRO-3 sets on it.
ZeroParameter: TypeAlias = Any


# Master weights and flat partitions.


class Partition(NamedTuple):
    """A tensor of master weights that this process steps."""

    group: int
    master: torch.Tensor
    # The same elements of the weights that the model computes with.
    weights: torch.Tensor
    # The parameters that lie in it, flattened. `None` if `weights` is itself one parameter.
    members: Sequence[Member] | None


def inner_optimizer(outer: Outer) -> torch.optim.Optimizer:
    """The optimizer that has the slots."""
    return outer.optimizer if isinstance(outer, WRAPPERS) else outer


def partitions(outer: Outer) -> Iterator[Partition]:
    """What this process steps, in the optimizer's own order. Nothing if `outer` keeps no masters."""
    if isinstance(outer, FP16_UnfusedOptimizer):
        for i, pairs in enumerate(map(zip, outer.fp32_groups, outer.fp16_groups)):
            yield from (Partition(i, master, parameter, None) for master, parameter in pairs)
    elif isinstance(outer, FP16_Optimizer):
        for i, (master, parameters) in enumerate(zip(outer.fp32_groups_flat, outer.fp16_groups)):
            members = _members(parameters, _positions(parameters), 0, master.numel())
            yield Partition(i, master, outer.fp16_groups_flat[i], members)
    elif isinstance(outer, Stage3):
        # Each parameter is split between the processes, and a sub-group lays this process's pieces end to end.
        for i, parameters in enumerate(outer.fp16_groups):
            rank = dist.get_rank(parameters[0].ds_process_group)
            offsets = end_to_end(parameter.ds_tensor.ds_numel for parameter in parameters)
            members = [_piece(parameter, rank, offset) for parameter, offset in zip(parameters, offsets)]
            master, weights = outer.fp32_partitioned_groups_flat[i], outer.fp16_partitioned_groups_flat[i]
            yield Partition(outer.sub_group_to_group_id[i], master, weights, members)
    # Stages 1 and 2.
    for i, (weights, processes) in enumerate(split_weights(outer)):
        is_bf16 = isinstance(outer, BF16_Optimizer)
        master = outer.fp32_groups_flat_partition[i] if is_bf16 else outer.single_partition_of_fp32_groups[i]
        parameters, places = _in_buffer(outer, i)
        rank, size = dist.get_rank(processes), master.numel()
        yield Partition(i, master, weights[rank], _members(parameters, places, rank * size, (rank + 1) * size))


def split_weights(outer: Outer) -> Iterable[tuple[Sequence[torch.Tensor], dist.ProcessGroup]]:
    """At stages 1 and 2 a group's weights are one buffer. For each: its pieces, and the processes that step them."""
    if isinstance(outer, BF16_Optimizer):
        return zip(outer.bf16_partitioned_groups, outer.real_dp_process_group)
    if isinstance(outer, Stage12):
        return zip(outer.parallel_partitioned_bit16_groups, outer.real_dp_process_group)
    return ()


def _in_buffer(outer: Outer, group: int) -> tuple[list[nn.Parameter], dict[int, int]]:
    """At stages 1 and 2: the parameters of a group, and where each starts in the group's buffer, by its `id`."""
    if isinstance(outer, BF16_Optimizer):
        return outer.bf16_groups[group], _positions(outer.bf16_groups[group])
    # With `round_robin_gradients` the buffer has the parameters in another order than the group. Newer releases may pad
    # between them and list the offsets. Older ones lay them end to end.
    stored, padded = outer.round_robin_bit16_groups[group], getattr(outer, "round_robin_bit16_offsets", None)
    return outer.bit16_groups[group], dict(zip(map(id, stored), padded[group])) if padded else _positions(stored)


def _positions(parameters: Sequence[nn.Parameter]) -> dict[int, int]:
    """Where each of `parameters` starts if they are laid end to end, by its `id`."""
    return dict(zip(map(id, parameters), end_to_end(map(torch.numel, parameters))))


def _members(parameters: Sequence[nn.Parameter], offsets: dict[int, int], start: int, stop: int) -> list[Member]:
    """The members of elements `start` to `stop` of a buffer that has each parameter at the offset for its `id`."""
    return [Member(p, tuple(p.shape), *span_in_group(offsets[id(p)], p.numel(), start, stop)) for p in parameters]


def _piece(parameter: ZeroParameter, rank: int, offset: int) -> Member:
    """The piece of a ZeRO-3 parameter that `rank` has, as a member of a partition in which it lies at `offset`."""
    span = span_of_piece(parameter.ds_numel, parameter.ds_tensor.ds_numel, rank, offset)
    return Member(parameter, tuple(parameter.ds_shape), *span)


def is_partitioned(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is a ZeRO-3 parameter. Its own shape is then empty."""
    return "ds_tensor" in tensor.__dict__


def shape_of(parameter: ZeroParameter) -> Shape:
    """The shape of `parameter` before ZeRO-3 partitioned it."""
    return tuple(parameter.ds_shape if is_partitioned(parameter) else parameter.shape)


def own_piece(parameter: ZeroParameter) -> tuple[Member, torch.Tensor]:
    """This process's part of a ZeRO-3 parameter, and the flat tensor that holds it."""
    return _piece(parameter, dist.get_rank(parameter.ds_process_group), 0), parameter.ds_tensor


# Loss scaling, and keeping DeepSpeed's own copies and views current after a load.


def loss_scaler(outer: Outer) -> Any:
    """The object that has `cur_scale`, if the loss scale is dynamic."""
    if isinstance(outer, STAGE_0):
        # Earlier releases keep these fields on the wrapper itself.
        scaler = outer.loss_scale_config if hasattr(outer, "loss_scale_config") else outer
        return scaler if scaler.dynamic_loss_scale else None
    return outer.loss_scaler if isinstance(outer, (Stage12, Stage3)) and outer.loss_scaler.dynamic else None


def grad_scaler(engine: DeepSpeedEngine) -> Any:
    """The `GradScaler` of fp16 `torch_autocast`."""
    own = getattr(engine.optimizer, "torch_autocast_gradscaler", None)
    return own or vars(engine).get("torch_autocast_z0_gradscaler")


def backup_slots(outer: Outer) -> list[tuple[dict[Any, Any], torch.Tensor]]:
    """With partial offload, a second optimizer steps the masters that stay on the device. Gives each with its `state`."""
    backup = getattr(outer, "backup_optimizer", None)
    if backup is None:
        return []
    masters = outer.fp32_partitioned_groups_flat
    return [(backup.state, master) for i, master in enumerate(masters) if outer.subgroup_to_device[i] != "cpu"]


def relink_parameters(outer: Outer) -> None:
    """Make each parameter a view of the flat buffer again, in case the user or a hook has assigned to its `data`."""
    for group, (pieces, _) in enumerate(split_weights(outer)):
        parameters, places = _in_buffer(outer, group)
        # Linking takes far longer than this look at whether it is needed.
        start, dtype = pieces[0].data_ptr(), pieces[0].dtype
        if all(
            p.data_ptr() == start + places[id(p)] * dtype.itemsize and p.dtype == dtype and p.is_contiguous()
            for p in parameters
        ):
            continue
        if isinstance(outer, BF16_Optimizer):
            outer._update_storage_to_flattened_tensor(parameters, outer.bf16_groups_flat[group])
        else:
            outer._update_model_bit16_weights(group)


def relink_slots(outer: Outer) -> None:
    """DeepSpeed keeps views of the slots, as for `safe_get_full_optimizer_state`. Take them anew from the loaded slots."""
    if isinstance(outer, Stage3):
        kept = getattr(outer, "muon_momentum_buffer_partitioned_groups_flat", {})
        for i in kept:
            kept[i] = outer.optimizer.state[outer.fp32_partitioned_groups_flat[i]][MOMENTUM]
    if isinstance(outer, (Stage12, BF16_Optimizer)):
        outer._hp_optimizer_states_linked = False
        # The old views would keep the memory of slots that the load has dropped.
        for parameter in itertools.chain(*(outer.bit16_groups if isinstance(outer, Stage12) else outer.bf16_groups)):
            if parameter._hp_mapping is not None:
                parameter._hp_mapping.optim_fragment = None
        if any(outer.optimizer.state.values()):
            outer._lazy_init_hp_params_optimizer_state()


# What kind of engine, optimizer or parameter this is.


def is_in_use(parameter: torch.Tensor) -> bool:
    """Whether some engine's optimizer has taken `parameter` over, or its hooks are fetching it."""
    marks = parameter.__dict__
    return (
        marks.get("_hp_mapping") is not None
        or marks.get("_z3_optimizer") is not None
        or bool(marks.get("ds_active_sub_modules"))
        or marks.get("ds_status") == ZeroParamStatus.INFLIGHT
    )


def is_accumulating(engine: DeepSpeedEngine) -> bool:
    """Whether `engine` holds gradients of a step that it has not taken yet."""
    # Accelerate sets this before each backward pass, and steps at once if it is true.
    return engine._is_gradient_accumulation_boundary is False


def has_just_stepped(engine: DeepSpeedEngine) -> bool:
    """Whether the last backward pass ended in a step. For a script that drives `engine` itself, this is not known."""
    return engine._is_gradient_accumulation_boundary is True


def has_own_tensor_parallelism(engine: DeepSpeedEngine) -> bool:
    """Whether the model's own code splits its weights, as Megatron's does, so that DeepSpeed does not know how."""
    if isinstance(engine, PipelineEngine):
        # Its `mp_world_size` also counts the stages.
        return engine.grid.get_slice_parallel_world_size() > 1
    # Training with AutoTP came with 0.16.4.
    return engine.mp_world_size > 1 and not (hasattr(type(engine), "autotp_size") and engine.autotp_size() > 1)


def sharding_spec(engine: DeepSpeedEngine) -> str | None:
    """Which of the model's slices, or which share of AutoEP's experts, this process has. The shapes do not tell."""
    if (layer := autoep_layer(engine)) is not None:
        return f"share {layer.ep_rank} of {layer.ep_size}"
    if engine.mpu is not None and engine.mp_world_size > 1:
        return f"slice {engine.mpu.get_model_parallel_rank()} of {engine.mp_world_size}"
    return None


def autoep_layer(engine: DeepSpeedEngine) -> nn.Module | None:
    """The first layer whose experts AutoEP has split between processes, if there is one."""
    modules = engine.modules() if engine.has_moe_layers else ()
    return next((module for module in modules if getattr(type(module), "_is_autoep_layer", False)), None)


def uses_nvme(engine: DeepSpeedEngine) -> bool:
    offloads = (engine.zero_offload_optimizer(), engine.zero_offload_param())
    return any(offload is not None and offload.device == "nvme" for offload in offloads)


def token_schedule(engine: DeepSpeedEngine) -> Any:
    """What counts the tokens that random layerwise token dropping keeps, if that is on."""
    return engine.random_ltd_scheduler if engine.random_ltd_enabled() else None


def uses_deepcompile(engine: DeepSpeedEngine) -> bool:
    # Earlier releases keep no flag. There, compiling a ZeRO engine starts it if the config asks for it.
    asked = hasattr(type(engine), "is_deepcompile_enabled") and engine.is_deepcompile_enabled()
    return vars(engine).get("_deepcompile_active", asked and engine.is_compiled and engine.zero_optimization())


def is_unknown_engine(engine: DeepSpeedEngine) -> bool:
    # By exact class, since the hybrid engine keeps copies of the weights. Older releases have no `DualPipeVEngine`.
    kind = type(engine)
    return kind not in (DeepSpeedEngine, PipelineEngine) and kind.__module__ != "deepspeed.runtime.pipe.dualpipev"


def has_unknown_wrapper(engine: DeepSpeedEngine) -> bool:
    # By exact class, since ZenFlow, SuperOffload, Reflow and MiCS are subclasses that keep their state elsewhere.
    outer = engine.optimizer
    return outer is not None and outer is not engine.basic_optimizer and type(outer) not in WRAPPERS


def has_offloaded_states(outer: Outer) -> bool:
    return bool(getattr(outer, "offloaded_states", None))


def drives(engine: DeepSpeedEngine, optimizer: torch.optim.Optimizer) -> bool:
    """Whether `optimizer` is that of `engine`, or the user's original, whose groups a replacement has taken over."""
    if optimizer is engine.optimizer or optimizer is engine.basic_optimizer:
        return True
    taken = {id(group) for group in getattr(engine.basic_optimizer, "param_groups", ())}
    return any(id(group) in taken for group in optimizer.param_groups)


def is_placeholder(optimizer: Outer) -> bool:
    """Whether `optimizer` is what an engine has in place of one. `prepare` lists it among the optimizers."""
    return isinstance(optimizer, DeepSpeedZeRoOffload) or not getattr(optimizer, "using_real_optimizer", True)


def partition_loader(outer: Outer, count: int) -> Callable[[Any], object] | None:
    """What loads this process's `outer.state_dict()` at stages 1 to 3, in a job of `count` processes."""
    if not isinstance(outer, (Stage12, BF16_Optimizer, Stage3)):
        return None
    # ZeRO takes a list with the state of every process, and reads this process's item.
    return lambda state: outer.load_state_dict([state] * count, load_from_fp32_weights=True)


def overflow(outer: Outer) -> bool:
    """Whether the last step was skipped, which Accelerate asks before it steps a scheduler."""
    return bool(getattr(outer, "overflow", False))


def set_overflow(outer: Outer, value: bool) -> None:
    if hasattr(outer, "overflow"):
        outer.overflow = value


def is_one_bit(optimizer: torch.optim.Optimizer) -> bool:
    return any(cls.__module__.startswith("deepspeed.runtime.fp16.onebit.") for cls in type(optimizer).__mro__)


def is_muon(optimizer: torch.optim.Optimizer) -> bool:
    return any(cls.__module__.startswith("deepspeed.runtime.zero.muon.") for cls in type(optimizer).__mro__)


class Conventions(NamedTuple):
    """How an optimizer's slots differ from those of torch's optimizers."""

    # Whether `step` is an int, and not a tensor.
    counts_in_ints: bool
    # Whether only the last parameter of a group has the true `step`. The others, and the group itself, keep a 0.
    counts_per_group: bool
    # Whether the slots are in fp32 also for 16-bit masters.
    keeps_fp32: bool


def conventions(optimizer: Outer) -> Conventions:
    if is_muon(optimizer):
        # It hands the parameters that are not matrices to a second optimizer, or else runs an Adam of its own on them.
        helper = optimizer.aux_optimizer
        return Conventions(True, False, False) if helper is None else conventions(helper)
    own = {cls.__name__ for cls in type(optimizer).__mro__ if cls.__module__.startswith("deepspeed.ops.")}
    fp32 = getattr(optimizer, "fp32_optimizer_states", False)
    return Conventions(bool(own), bool(own & {"FusedAdam", "FusedLion"}), fp32)


def whole_momentum(outer: Outer, group: int) -> list[Member] | None:
    """
    Muon needs whole matrices. So at stages 1 and 2, unless it is offloaded, the momentum of a partition is not laid out
    like that partition: it has the whole of each parameter that reaches into it. Gives their places in that case.
    """
    if not (isinstance(outer, Stage12) and is_muon(outer.optimizer)) or outer.cpu_offload:
        return None
    if not outer.optimizer.param_groups[group]["use_muon"]:
        return None
    places, members = _positions(outer.params_in_partition[group]), []
    for parameter in outer.bit16_groups[group]:
        stop = parameter.numel() if id(parameter) in places else 0
        members.append(Member(parameter, tuple(parameter.shape), 0, stop, places.get(id(parameter), 0)))
    return members


def is_quantized(parameter: torch.Tensor) -> bool:
    """Whether ZeRO-3 or an `OptimizedLinear` has quantized `parameter`."""
    marks = parameter.__dict__
    return hasattr(marks.get("ds_tensor"), "ds_quant_scale") or (is_lora_base(parameter) and "quantizer" in marks)


def is_lora_base(parameter: torch.Tensor) -> bool:
    """Whether `parameter` is the frozen weight of an `OptimizedLinear`."""
    return bool(parameter.__dict__.get("ds_optim_param"))


def is_on_nvme(parameter: torch.Tensor) -> bool:
    return getattr(parameter.__dict__.get("ds_tensor"), "final_location", None) == "nvme"


def is_expert(parameter: torch.Tensor) -> bool:
    return parameter.__dict__.get("allreduce") is False


# Experts, pipelines and AutoTP.


def local_experts(module: nn.Module) -> tuple[nn.ModuleList, int, int] | None:
    """For an MoE layer: this process's experts, its rank among the processes that share them out, and their number."""
    if not isinstance(module, MOELayer) or (module.ep_size > 1 and module.ep_group is None):
        return None
    rank = dist.get_rank(module.ep_group) if module.ep_size > 1 else 0
    return module.experts.deepspeed_experts, rank, module.ep_size


def is_stage(module: nn.Module) -> bool:
    """Whether `module` is this process's stage of a pipeline that has several."""
    return isinstance(module, PipelineModule) and module.num_stages > 1


def has_tied_layers(module: PipelineModule) -> bool:
    """Whether `module` is a stage of a pipeline that ties layers, on this stage or on others."""
    return is_stage(module) and any(hasattr(spec, "tied_weight_attr") for spec in module._layer_specs)


def later_copies(stage: PipelineModule) -> Iterator[tuple[nn.Module, int, set[int]]]:
    """Each tied layer that an earlier stage has too: the layer, its number here, and the ids of its tied weights."""
    for key, tie in stage.tied_comms.items():
        if stage.global_rank != tie["ranks"][0]:
            numbers = (i for i, spec in enumerate(stage._layer_specs) if getattr(spec, "key", None) == key)
            number = next(i for i in numbers if stage.stage_owner(i) == stage.stage_id)
            yield tie["module"], number, {id(attrgetter(name)(tie["module"])) for name in tie["weight_attr"]}


_RECORD = "ds_autotp_universal_checkpoint_meta"
# These layers transpose a weight, or cut it along another dimension than their record says.
_MISRECORDED = ("conv_LinearLayer", "Conv_LinearALlreduce")


class SliceRecord(NamedTuple):
    """What AutoTP notes on a parameter for its universal checkpoints, as far as it is about this process."""

    shape: Shape
    # The shapes in which it viewed the whole parameter and this process's slice when it cut the one into the other.
    view: Shape
    local_view: Shape
    # Each block's size, and then its `(offset, strides)` in `view` and in `local_view`.
    pieces: list[tuple[Shape, tuple[int, Shape], tuple[int, Shape]]]


def is_split_layer(module: nn.Module) -> bool:
    """Whether `module` is one of the layers that AutoTP puts in place of a layer that it has split."""
    return type(module).__module__ == "deepspeed.module_inject.layers" and getattr(module, "tp_world_size", 1) > 1


def is_tensor_parallel(parameter: torch.Tensor, holders: Sequence[nn.Module] = ()) -> bool:
    """Whether `parameter` may be a slice. A deep copy of a model loses its parameters' marks, but keeps AutoTP's layers."""
    marks = parameter.__dict__
    return bool(marks.get("tensor_model_parallel")) or _RECORD in marks or any(map(is_split_layer, holders))


def slice_record(parameter: torch.Tensor, holders: Sequence[nn.Module]) -> SliceRecord | None:
    """AutoTP's record. `None` if it has none, as in older releases, or the slice is no plain copy of blocks of the whole."""
    meta = parameter.__dict__.get(_RECORD)
    if not meta or any(type(holder).__name__ in _MISRECORDED for holder in holders):
        return None
    found = meta["conversion"].get("affine_map")
    if found is None and meta.get("partition_sizes") and find_spec("deepspeed.checkpoint.affine"):
        # An embedding that is cut by columns stays an `nn.Embedding`, and has only the widths of the slices.
        from deepspeed.checkpoint.affine import contiguous_split_map

        found = contiguous_split_map(meta["logical_shape"], meta["partition_sizes"], meta["partition_dim"]).to_dict()
    if found is None:
        return None
    ranks = [holder.tp_index for holder in holders if hasattr(holder, "tp_index")]
    own = found["ranks"][ranks[0] if ranks else groups.get_tensor_model_parallel_rank()]
    if any("scale" in piece for piece in own["pieces"]):
        return None
    pieces = [(tuple(piece["shape"]), piece["source"], piece["dest"]) for piece in own["pieces"]]
    return SliceRecord(meta["original_shape"], tuple(found["logical_shape"]), tuple(own["shard_shape"]), pieces)
