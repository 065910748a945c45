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
"""Gets and loads models and optimizers under ZeRO."""

# splice nothing
from .utils import (
    # splice below: broadcast_object_list,
    extract_model_from_parallel,
    # splice nothing
)

# splice below: )
from .utils.deepspeed import ZeroPartitions

# splice nothing


class _Target:
    def inspect(self):
        # splice below: self.live = self.replicated = self.obj.state_dict()
        if self.accelerator.distributed_type == DistributedType.DEEPSPEED:
            # A model's own `state_dict` has no master weights, and at stage 3 no data at all.
            params = [param for model in self.accelerator._models for param in model.parameters()]
            storages = {param.untyped_storage().data_ptr() for param in params}
            for path, value in tree_leaves_with_path(self.live):
                if (
                    type(value) in (torch.Tensor, torch.nn.Parameter)
                    and value.untyped_storage().data_ptr() in storages
                ):
                    raise NotImplementedError(
                        f"{self.name}{keystr(path)} is empty, or a weight under ZeRO. Pass its model itself."
                    )


# splice nothing
class _Optimizer(_Target):
    def inspect(self):
        # splice instead of: self.live = self.optimizer.state_dict()
        self.live = self.read()

    # splice above: def find_parameters(
    def read(self):
        return self.optimizer.state_dict()

    # splice nothing
    def check(self, saved, result):
        # splice instead of: if unknown := [key for key in saved
        if "master_weights" in saved and self.accelerator.distributed_type != DistributedType.DEEPSPEED:
            self.skip(result, "this run keeps no master weights.", "master_weights")
        if unknown := [key for key in saved if key not in (HEADER, "state", "param_groups", "master_weights")]:
            # splice nothing
            pass


# splice above: def _target_class(
def _find_engine(accelerator, params):
    """Returns the DeepSpeed engine that has any of `params`, unless it has neither an optimizer nor partitions."""
    for model in accelerator._models:
        if hasattr(model, "zero_optimization_stage") and not set(params).isdisjoint(model.parameters()):
            if model.optimizer is not None or model.zero_optimization_stage() == 3:
                return model


class _ZeroModel(_Model):
    """A model in a run with DeepSpeed. The values of its trained parameters are their fp32 master weights."""

    def inspect(self):
        self.module = extract_model_from_parallel(self.obj, keep_torch_compile=False)
        engine = _find_engine(self.accelerator, list(self.module.parameters()))
        self.partitions = None if engine is None else ZeroPartitions(engine)
        self.remember(self.module.state_dict(keep_vars=True))
        _require_supported(self.live, self.name)
        owned = set(() if engine is None else engine.parameters())
        self.params = {name: value for name, value in self.live.items() if name in self.shapes and value in owned}
        listed = set(self.params.values())
        for name, param in self.module.named_parameters():
            if param not in listed and (param in owned or hasattr(param, "ds_tensor")):
                raise NotImplementedError(
                    f"{self.name}: under ZeRO, {name} must be in a prepared model, and in its `state_dict` as it is."
                )
        self.shapes.update({name: param.ds_shape for name, param in self.params.items() if hasattr(param, "ds_shape")})
        self.layout = list(self.shapes.items())
        self.replicated = [param for param in self.module.parameters() if param not in owned]

    def get(self):
        copies = {
            param: self.copy(self.partitions.gather_weight(param)) for param in dict.fromkeys(self.params.values())
        }
        return {
            name: copies[value] if name in self.params else tree_map(self.copy, value)
            for name, value in self.live.items()
        }

    def load(self, saved, sender):
        if self.partitions is not None:
            names = [name for name in self.params if name in saved]
            self.partitions.set_weights((self.params[name], sender.receive(saved[name])) for name in names)
        super().load({name: value for name, value in saved.items() if name not in self.params}, sender)


class _ZeroOptimizer(_Optimizer):
    def find_parameters(self):
        engine = next(
            model for model in self.accelerator._models if getattr(model, "optimizer", None) is self.optimizer
        )
        self.partitions = ZeroPartitions(engine)
        if engine.lr_scheduler is not None:
            if not any(each.scheduler is engine.lr_scheduler for each in self.accelerator._schedulers):
                raise NotImplementedError(
                    f"{self.name}: prepare a `DummyScheduler` for the DeepSpeed config's scheduler."
                )
        self.optimizer, self.is_sharded = self.optimizer.optimizer, True
        name_of = {param: _bare_name(name) for name, param in engine.module.named_parameters()}
        if not name_of.keys() >= self.partitions.pieces.keys():
            raise NotImplementedError(f"{self.name}: under ZeRO, all its parameters must be in the model.")
        self.params = {name_of[param]: param for param in self.partitions.pieces}
        members = {master: {} for group in self.partitions.groups for master in group}
        for param, (master, piece) in self.partitions.pieces.items():
            members[master][name_of[param]] = piece.shape
        return self.partitions.groups, members

    def piece(self, name):
        return self.partitions.pieces[self.params[name]][1]

    def read(self):
        # At stage 3 the groups list no parameters between steps, so the optimizer's own `state_dict` would fail.
        state = {index: self.optimizer.state.get(master, {}) for index, master in enumerate(self.stepped)}
        # `FusedAdam` leaves a `step` in its groups that it does not count in.
        groups = [
            {key: value for key, value in group.items() if key not in ("params", "step")}
            for group in self.optimizer.param_groups
        ]
        return {"state": state, "param_groups": groups}

    def inspect_slots(self):
        self.require_elementwise()
        self.layout = [self.names, [list(slots) for slots in self.live["state"].values()]]

    def gather_slots(self):
        state = {}
        for master, slots in zip(self.stepped, self.live["state"].values()):
            for name in self.members[master]:
                state[name] = {}
                for key, value in slots.items():
                    if key == "step":
                        # DeepSpeed's optimizers count in an int, and torch's in a tensor.
                        value = torch.tensor(float(value))
                    elif getattr(value, "ndim", 0):
                        value = self.piece(name).gather(value, self.accelerator.device)
                    state[name][key] = self.copy(value)
        return state

    def get(self):
        state = super().get()
        state[HEADER] = {"version": FORMAT_VERSION, "deepspeed": self.partitions.get_progress()}
        # The precision of the master weights would be lost unless their model is in the same call.
        in_call = {param for model in self.models for param in model.parameters()}
        for name, param in self.params.items():
            if param.dtype != torch.float32 and param not in in_call:
                master = self.copy(self.partitions.gather_weight(param))
                state.setdefault("master_weights", {})[name] = master
        return state

    def check(self, saved, result):
        super().check(saved, result)
        self.require_alike(saved)
        # For a parameter with no dimensions, only the others can tell a counter from a slot such as `exp_avg`.
        states = {name: saved["state"].get(name, {}) for name in self.params}
        self.elementwise = {key for slots in states.values() for key in slots if getattr(slots[key], "ndim", 0)}
        for name, slots in states.items():
            for key in self.elementwise & slots.keys():
                self.require_shape(slots[key], self.piece(name).shape, "state", name, key)
        self.masters = {name: value for name, value in saved.get("master_weights", {}).items() if name in self.params}
        for name, value in self.masters.items():
            self.require_shape(value, self.piece(name).shape, "master_weights", name)
        # A state from another setup has no counters, and one from another precision no loss scale.
        self.progress = self.partitions.get_progress()
        saved_progress = saved.get(HEADER, {}).get("deepspeed", {})
        self.progress.update({key: value for key, value in saved_progress.items() if key in self.progress})
        if unknown := saved_progress.keys() - {*self.progress, "loss_scaler"}:
            raise NotImplementedError(f"{self.name}: the DeepSpeed entries {sorted(unknown)} are not supported.")
        self.result = result

    def load(self, saved, sender):
        for group, options in zip(self.optimizer.param_groups, self.options(saved, sender)):
            group.update(options)
        for master in self.stepped:
            slots = {}
            for name in self.members[master]:
                for key, value in saved["state"].get(name, {}).items():
                    if key not in slots:
                        slots[key] = torch.zeros_like(master) if key in self.elementwise else _copy(value)
                    if key in self.elementwise:
                        self.piece(name).within(slots[key]).copy_(self.piece(name).cut(sender.receive(value)))
            self.partitions.set_slots(master, slots)
        self.partitions.set_progress(self.progress)

        # Master weights from another step than the model's weights would replace those at the next step.
        stale = False
        for name, value in self.masters.items():
            param, value = self.params[name], sender.receive(value)
            if torch.equal(self.partitions.gather_weight(param).cpu().to(param.dtype), value.to(param.dtype)):
                master, piece = self.partitions.pieces[param]
                piece.within(master).copy_(piece.cut(value))
            else:
                stale = True
        if stale:
            self.skip(self.result, "they do not round to the model's weights. Load the model first.", "master_weights")


# splice nothing
def _target_class(accelerator, obj, path):
    if isinstance(obj, (torch.nn.Module, torch.optim.Optimizer)):
        if accelerator.distributed_type == DistributedType.DEEPSPEED:
            # splice instead of: raise NotImplementedError(f"{name}: models and optimizers are not supported
            return _ZeroModel if isinstance(obj, torch.nn.Module) else _ZeroOptimizer


# splice nothing
def get_accelerator_state_dict(accelerator, obj):
    # splice below: header = {"version": FORMAT_VERSION
    if accelerator.distributed_type == DistributedType.DEEPSPEED:
        # Says why the state has no `GradScaler`: the loss scale is in the optimizer's state.
        header["engine_scales_loss"] = True


# splice nothing
def load_accelerator_state_dict(accelerator, targets, sections, header, result):
    # splice below: result = LoadResult(
    for target in targets:
        if isinstance(target.obj, GradScaler) and sections[target.path] is None and header.get("engine_scales_loss"):
            result.missing_keys.remove(target.name)
            target.skip(result, "the state is from DeepSpeed, which scales the loss itself.")
