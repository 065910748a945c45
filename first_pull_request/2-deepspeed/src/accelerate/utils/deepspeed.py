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
"""Where ZeRO keeps each parameter and its optimizer state."""

# splice below: from copy import deepcopy
from typing import NamedTuple

# splice instead of: from torch import optim
import torch
from torch import optim


# splice at the end
class ZeroPiece(NamedTuple):
    """The `length` elements of a parameter, from `start` on, that this process keeps at `offset` in a flat tensor."""

    shape: torch.Size
    start: int
    length: int
    offset: int

    @classmethod
    def overlap(cls, shape: torch.Size, start: int, stop: int, offset: int = 0):
        """For a process that keeps the elements `start` to `stop`, which may reach past either end, from `offset` on."""
        first = min(max(start, 0), shape.numel())
        length = max(min(stop, shape.numel()) - first, 0)
        return cls(shape, first, length, offset + first - start if length else 0)

    def within(self, flat: torch.Tensor) -> torch.Tensor:
        return flat.detach().narrow(0, self.offset, self.length)

    def cut(self, whole: torch.Tensor) -> torch.Tensor:
        return whole.detach().reshape(-1).narrow(0, self.start, self.length)

    def gather(self, flat: torch.Tensor, device: torch.device) -> torch.Tensor:
        """Joins the pieces in the `flat` tensors of all processes. This is a collective."""
        whole = torch.zeros(self.shape, dtype=flat.dtype, device=device)
        self.cut(whole).copy_(self.within(flat))
        # Each byte is zero on all processes but one, so the sum is exact for any dtype.
        torch.distributed.all_reduce(whole.view(-1).view(torch.uint8))
        return whole


class ZeroPartitions:
    """
    Internal map of where a DeepSpeed engine keeps its parameters at ZeRO stages 1 to 3.

    The optimizer steps flat fp32 master weights, of which each process has one partition, and keeps its state for
    these. The model computes with copies of them, which are whole at stages 1 and 2 and partitioned at stage 3.

    Args:
        engine (deepspeed.runtime.engine.DeepSpeedEngine): the engine to map
    """

    counters = ("global_steps", "global_samples", "skipped_steps", "micro_steps")
    loss_scale_fields = {"cur_scale": float, "cur_iter": int, "last_overflow_iter": int, "cur_hysteresis": int}

    def __init__(self, engine):
        self.engine, self.zero = engine, engine.optimizer
        self.is_stage3 = engine.zero_optimization_stage() == 3
        self.require_supported()
        # For each parameter group, its master weights. For each trained parameter, its master and its piece there.
        self.groups = [[] for _ in self.zero.optimizer.param_groups]
        self.pieces = {}
        rank = torch.distributed.get_rank()
        if self.is_stage3:
            for i, (master, params) in enumerate(zip(self.zero.fp32_partitioned_groups_flat, self.zero.fp16_groups)):
                self.groups[self.zero.sub_group_to_group_id[i]].append(master)
                offset = 0
                for param in params:
                    self.pieces[param] = master, self.stage3_piece(param, offset)
                    offset += param.ds_tensor.ds_numel
        else:
            if hasattr(self.zero, "bf16_groups"):
                parts = self.zero.fp32_groups_flat_partition, self.zero.bf16_groups, self.zero.bf16_groups_flat
            else:
                parts = self.zero.single_partition_of_fp32_groups, self.zero.bit16_groups, self.zero.bit16_groups_flat
            for group, master, params, flat in zip(self.groups, *parts):
                group.append(master)
                for param in params:
                    # Each parameter is a view of `flat`, which gives its place however DeepSpeed orders and pads them.
                    if param.untyped_storage().data_ptr() != flat.untyped_storage().data_ptr():
                        raise NotImplementedError("A parameter's `data` was replaced after `accelerator.prepare`.")
                    start = rank * master.numel() - (param.storage_offset() - flat.storage_offset())
                    self.pieces[param] = master, ZeroPiece.overlap(param.shape, start, start + master.numel())
        if any(master.dtype != torch.float32 for master, _ in self.pieces.values()):
            raise NotImplementedError("DeepSpeed with 16-bit master weights is not supported.")

    def require_supported(self):
        engine, zero = self.engine, self.zero
        offloads = (engine.zero_offload_optimizer(), engine.zero_offload_param())
        # By exact class, since subclasses such as MiCS and ZenFlow keep their state elsewhere.
        known = ("DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3", "BF16_Optimizer")
        features = {
            "ZeRO stage 0": engine.zero_optimization_stage() == 0,
            f"`{type(engine).__name__}`": type(engine).__name__ != "DeepSpeedEngine",
            f"`{type(zero).__name__}` as its optimizer": type(zero).__name__ not in known,
            "no optimizer": not getattr(zero, "using_real_optimizer", True),
            "model parallelism": engine.mpu is not None or engine.mp_world_size > 1,
            "mixture-of-experts layers": engine.has_moe_layers,
            "NVMe offload": any(offload is not None and offload.device == "nvme" for offload in offloads),
            "partial offload": getattr(zero, "backup_optimizer", None) is not None,
            "`offload_states`": getattr(zero, "offloaded_states", None),
            "`zero_hpz_partition_size`": getattr(zero, "zero_hpz_partition_size", 1) > 1,
            "quantized weights": getattr(zero, "zero_quantized_nontrainable_weights", False),
            "`OptimizedLinear`": any(hasattr(param, "ds_optim_param") for param in engine.parameters()),
            "fp16 `torch_autocast`": getattr(zero, "torch_autocast_gradscaler", None) is not None,
            "DeepCompile": engine.config.get("compile", {}).get("deepcompile"),
            "`random_ltd`": engine.random_ltd_enabled(),
        }
        for feature, is_used in features.items():
            if is_used:
                raise NotImplementedError(f"DeepSpeed with {feature} is not supported.")

    @staticmethod
    def stage3_piece(param, offset: int = 0) -> ZeroPiece:
        size, rank = param.ds_tensor.ds_numel, torch.distributed.get_rank()
        return ZeroPiece.overlap(torch.Size(param.ds_shape), rank * size, (rank + 1) * size, offset)

    def gather_weight(self, param) -> torch.Tensor:
        """Returns the whole of a parameter or buffer, from the master weights if it has any. This is a collective."""
        if param in self.pieces:
            master, piece = self.pieces[param]
            return piece.gather(master, self.engine.device)
        if hasattr(param, "ds_tensor"):
            return self.stage3_piece(param).gather(param.ds_tensor, self.engine.device)
        return param

    def set_weights(self, weights):
        """Writes each `(param, whole)` of `weights`. All processes must pass the same."""
        if self.is_stage3:
            # Releases the copies that were gathered from the old weights.
            self.zero.checkpoint_event_prologue()
        for param, whole in weights:
            if param in self.pieces:
                # Otherwise the next step would overwrite the parameter with its old master weights.
                master, piece = self.pieces[param]
                piece.within(master).copy_(piece.cut(whole))
            if hasattr(param, "ds_tensor"):
                piece = self.stage3_piece(param)
                piece.within(param.ds_tensor).copy_(piece.cut(whole))
            else:
                param.detach().copy_(whole)
        if self.is_stage3:
            self.zero.checkpoint_event_epilogue()

    def set_slots(self, master, slots: dict):
        """Replaces the optimizer's state for `master`."""
        optimizer = self.zero.optimizer
        if "step" in slots:
            group = next(g for g, own in zip(optimizer.param_groups, self.groups) if any(master is m for m in own))
            if any(cls.__module__.startswith("deepspeed.") for cls in type(optimizer).__mro__):
                slots["step"] = int(slots["step"])
            else:
                device = master.device if group.get("fused") or group.get("capturable") else "cpu"
                slots["step"] = torch.tensor(float(slots["step"]), device=device)
        optimizer.state[master] = slots
        if not self.is_stage3:
            # Has the next step renew the views of the state that `safe_get_full_optimizer_state` reads.
            self.zero._hp_optimizer_states_linked = False

    @property
    def loss_scaler(self):
        scaler = getattr(self.zero, "loss_scaler", None)
        return scaler if getattr(scaler, "dynamic", False) else None

    def get_progress(self) -> dict:
        """Returns the engine's step counters and its dynamic loss scale."""
        progress = {name: int(getattr(self.engine, name)) for name in self.counters}
        progress["overflow"] = bool(getattr(self.zero, "overflow", False))
        if self.loss_scaler is not None:
            fields = self.loss_scale_fields.items()
            progress["loss_scaler"] = {name: kind(getattr(self.loss_scaler, name)) for name, kind in fields}
        return progress

    def set_progress(self, progress: dict):
        for name in self.counters:
            setattr(self.engine, name, progress[name])
        self.zero.overflow = progress["overflow"]
        if self.loss_scaler is not None:
            for name in self.loss_scale_fields:
                setattr(self.loss_scaler, name, progress["loss_scaler"][name])
