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
"""An optimizer's state, keyed by parameter name."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from ....optimizer import AcceleratedOptimizer
from ...engines.optimizer import OptimizerState, Unit
from ...errors import StateMismatchError
from ...format.layout import FORMAT_VERSION, HEADER, Path, at
from ...format.tree import ATOMS, find, is_dense
from ...geometry.ranges import FlatTensor
from ...geometry.shard import CPU, Shard, whole_shard
from ..base import Section, Target
from ..context import Context, GetContext, LoadContext, ReadItem
from ..masters import where_they_round
from ..names import LOOSE, name_parameters
from ..report import RETAKE
from .groups import merge_option, pair_groups, rename_saved
from .slot_loader import SlotLoader
from .slots import COUNTERS, LOCAL_OPTIONS, PER_ELEMENT, WHOLE_TENSOR_OPTIMIZERS, recipe_for


MASTERS = "master_weights"
# Entries of `optimizer.state` that belong to no parameter.
SHARED = "shared_state"
_RAW_DEEPSPEED_KEYS = {"base_optimizer_state", "optimizer_state_dict", "zero_stage", "fp32_groups_flat"}


def refuse_raw_state(state: Any, path: Path) -> None:
    """Recognize one process's own `optimizer.state_dict()` from an engine that shards it."""
    if not isinstance(state, Mapping):
        return
    slots = state.get("state")
    numbered = (
        [v for k, v in slots.items() if type(k) is int and isinstance(v, Mapping)]
        if isinstance(slots, Mapping)
        else []
    )
    if _RAW_DEEPSPEED_KEYS & state.keys():
        engine = "DeepSpeed"
    elif any(hasattr(value, "device_mesh") for entry in numbered for value in entry.values()):
        engine = "FSDP"
    else:
        return
    raise StateMismatchError(
        at(
            path,
            f"This is one process's own `optimizer.state_dict()` from {engine}, which has only that process's slices "
            f"and no names. {RETAKE}",
        )
    )


class OptimizerTarget(Target):
    kind = "optimizer"
    # After the model, whose weights decide which master weights can be used.
    load_order = 1

    def _open(self, ctx: Context) -> None:
        inner = self.obj.optimizer if isinstance(self.obj, AcceleratedOptimizer) else self.obj
        self.name = type(inner).__name__
        if hasattr(inner, "consolidate_state_dict"):
            raise NotImplementedError(
                at(self.path, f"`{self.name}` spreads its state over the processes in a way that is not supported.")
            )
        indexes = [ctx.index(model) for model in ctx.engine.models]
        self.layout = layout = ctx.engine.optimizer(inner)
        self.name = type(layout.optimizer).__name__
        parameters = [
            parameter
            for unit in layout.units
            for parameter in ([unit.tensor] if unit.members is None else [m.parameter for m in unit.members])
        ]
        names, self.known, self.owners = name_parameters(parameters, indexes)
        rest = iter(names)
        self.names = [[next(rest) for _ in ((0,) if unit.members is None else unit.members)] for unit in layout.units]
        self.is_prepared = inner is not self.obj or any(
            prepared.optimizer in (inner, layout.optimizer) or prepared.param_groups is layout.optimizer.param_groups
            for prepared in ctx.engine.prepared_optimizers(ctx.accelerator)
        )
        self.live = layout.read()
        self.groups: list[list[str]] = [[] for _ in self.live.groups]
        for unit, unit_names in zip(layout.units, self.names):
            self.groups[unit.group] += unit_names
        if not layout.ordered:
            place = {name: position for position, name in enumerate(self.known)}
            self.groups = [sorted(group, key=place.__getitem__) for group in self.groups]
        if self.name in WHOLE_TENSOR_OPTIMIZERS and any(unit.members is not None for unit in layout.units):
            raise self._unsplittable("its state")

    def _unsplittable(self, what: str) -> NotImplementedError:
        return NotImplementedError(
            at(
                self.path,
                f"`{self.name}` keeps {what} for one process's partition and not for each element of a parameter, so "
                "it cannot be put together by name. Use `accelerator.save_state` for this optimizer.",
            )
        )

    def describe(self, ctx: GetContext) -> dict[str, Any]:
        self._open(ctx)
        if not ctx.accelerator.sync_gradients:
            ctx.warnings.append(
                "An optimizer's state was taken in the middle of gradient accumulation. Gradients are not saved, so a "
                "resumed run would lose those of this step. Take it where `accelerator.sync_gradients` is true."
            )
        state: dict[str, Any] = {}
        self.irregular: set[str] = set()
        for unit, names, slots in zip(self.layout.units, self.names, self.live.slots):
            if not slots or unit.idle:
                continue
            if unit.members is None:
                state[names[0]] = self._describe_slots(unit, names[0], slots, ctx)
            else:
                state.update(zip(names, self._split_slots(unit, slots, ctx)))
        if self.layout.scattered:
            ctx.scattered.append((*self.path, "state"))

        rest = {**self.live.other, "param_groups": self.live.groups}
        if self.live.shared:
            rest[SHARED] = self.live.shared
        header = {**self.layout.extras(), **({"irregular_slots": sorted(self.irregular)} if self.irregular else {})}
        if header:
            rest[HEADER] = {"version": FORMAT_VERSION, **header}
        result = {"state": state, **ctx.describe(rest, self.path, plain=True)}
        for group, names in zip(result["param_groups"], self.groups):
            group["params"] = names
        if masters := self._describe_masters(ctx):
            result[MASTERS] = masters
        return result

    def _describe_slots(self, unit: Unit, name: str, slots: Mapping[str, Any], ctx: GetContext) -> dict[str, Any]:
        described = {}
        engine = ctx.engine
        shape, distributed = unit.tensor.shape, engine.is_distributed(unit.tensor)
        for slot, value in slots.items():
            spans = engine.is_distributed(value)
            if spans or is_dense(value):
                try:
                    described[slot] = shard = engine.shard(value)
                except (TypeError, ValueError, NotImplementedError) as error:
                    cause = at((*self.path, "state", name, slot), str(error))
                    raise type(error)(f"The state of `{self.name}` cannot be taken. {cause}") from None
                regular = shard.shape == shape
                if distributed and shard.shape and not (regular and spans):
                    raise self._unsplittable(repr(slot))
            elif distributed and type(value) not in ATOMS:
                raise self._unsplittable(repr(slot))
            else:
                regular = value is None
                path = (*self.path, "state", name, slot)
                described[slot] = value if type(value) in ATOMS else ctx.describe(value, path, plain=True)
            if not regular and slot in PER_ELEMENT:
                self.irregular.add(slot)
        return described

    def _split_slots(self, unit: Unit, slots: Mapping[str, Any], ctx: GetContext) -> list[dict[str, Any]]:
        """The slots of each parameter in a flat partition."""
        members = unit.members or ()
        described: list[dict[str, Any]] = [{} for _ in members]
        for slot, value in slots.items():
            if value is None or (slot == "step" and type(value) in (int, float)):
                column: list[Any] = [value] * len(members)
            elif type(value) is torch.Tensor and value.is_floating_point() and value.shape == unit.like.shape:
                flat = FlatTensor(value.view(-1))
                column = [member.shard(flat) for member in members]
            elif slot in COUNTERS and isinstance(value, torch.Tensor):
                # A shard for each, or they would share one tensor and count each step many times over.
                counter = whole_shard(value.reshape(()))
                column = [counter.astype(counter.dtype) for _ in members]
            else:
                raise self._unsplittable(repr(slot))
            for entry, item in zip(described, column):
                entry[slot] = item
        return described

    def _describe_masters(self, ctx: GetContext) -> dict[str, Shard]:
        partitioned = ctx.engine.partitioned
        masters = {
            name: entry
            for group in (self.groups if partitioned else ())
            for name in group
            if (entry := partitioned.get(id(self.known[name]))) and entry.rounded
        }
        in_call = {id(p) for model in (ctx.models if masters else ()) for p in ctx.index(model).parameters.values()}
        return {
            name: entry.shard.astype(entry.shard.dtype)
            for name, entry in masters.items()
            if id(entry.stand_in) not in in_call or (ctx.dtype and ctx.dtype.itemsize < entry.shard.dtype.itemsize)
        }

    def split_entries(self, state: Any) -> Any:
        # FSDP1 keeps no slots for a parameter that lies on other processes, just as if it never had a gradient.
        return find(state, ("state",))

    def check(self, section: Section, ctx: LoadContext) -> bool:
        self._open(ctx)
        units, report = self.layout.units, ctx.report
        if ctx.engine.discards_optimizer_state and not self.is_prepared:
            if not any(ctx.engine.is_distributed(unit.tensor) for unit in units):
                raise ValueError(
                    at(
                        self.path,
                        "This optimizer has not been prepared, and under FSDP and DeepSpeed `prepare` discards its "
                        "state. Call `accelerator.prepare` first, then load into the optimizer that it returns.",
                    )
                )
        saved = self._well_formed(section)
        self.header = dict(section.state.get(HEADER, {}))
        self.layout.check_extras(self.header)
        state, groups = saved.pop("state"), saved.pop("param_groups")
        listed = [group["params"] for group in groups]
        numbered = any(type(key) is int for keys in listed for key in keys)
        if numbered:
            report.hint(
                "If this is one process's own `optimizer.state_dict()` from an FSDP run, it has only that process's "
                f"slices. {RETAKE}"
            )
        # torch keeps entries that belong to no parameter beside the numbered ones.
        self.shared = {
            **saved.pop(SHARED, {}),
            **{k: state.pop(k) for k in list(state) if numbered and type(k) is str},
        }
        masters = saved.pop(MASTERS, {})
        self.other = saved

        rename = rename_saved(groups, state, self.groups, self.known, self.layout.drops_frozen, self.path)
        saved_groups = [[rename[key] for key in keys if key in rename] for keys in listed]
        state = {rename.get(key, key): slots for key, slots in state.items()}
        pairs = pair_groups(saved_groups, self.groups, self.path, report)
        self.options = {
            live: {k: v for k, v in groups[position].items() if k != "params" and k not in LOCAL_OPTIONS}
            for live, position in pairs.items()
        }
        recipe = recipe_for(self.layout.optimizer)
        if recipe and any(recipe.option not in options for options in self.options.values()):
            raise StateMismatchError(
                at(self.path, f"The state is another kind of optimizer's: `{self.name}` has `{recipe.option}`.")
            )
        listed_names = self._check_names(saved_groups, state, ctx)
        options = [{**group, **self.options.get(i, {})} for i, group in enumerate(self.live.groups)]
        self.loader = SlotLoader(self.layout, self.names, self.live.slots, options, (*self.path, "state"), ctx)
        self.loader.check(state, listed_names, set(self.header.get("irregular_slots", ())))
        self._check_masters({rename.get(key, key): value for key, value in masters.items()}, listed_names, ctx)
        return True

    def _well_formed(self, section: Section) -> dict[str, Any]:
        saved = self.own_dict(section, "param_groups")
        state, groups = saved.get("state"), saved["param_groups"]
        if not (
            all(isinstance(part, Mapping) for part in (state, saved.get(MASTERS, {}), saved.get(SHARED, {})))
            and isinstance(groups, (list, tuple))
            and all(isinstance(group, Mapping) and isinstance(group.get("params"), (list, tuple)) for group in groups)
            and all(type(key) in (int, str) for group in groups for key in group["params"])
        ):
            raise StateMismatchError(
                at(self.path, "The state is damaged: it needs a dict `state`, and `param_groups` that list `params`.")
            )
        return {**saved, "state": dict(state or {})}

    def _check_names(self, saved_groups: list[list[Any]], state: dict[Any, Any], ctx: LoadContext) -> set[str]:
        """Report the parameters that only one side has, and return those that both have."""
        live = dict.fromkeys(name for group in self.groups for name in group)
        saved = dict.fromkeys(name for group in saved_groups for name in group)
        # Engines differ in whether their groups keep frozen parameters, which have no state either way.
        missing = [name for name in live if name not in saved and self.known[name].requires_grad]
        unexpected = [name for name in state if name not in live or name not in saved] + [
            name
            for name in saved
            if name not in live and name not in state and (name not in self.known or self.known[name].requires_grad)
        ]
        for name in missing:
            ctx.report.missing((*self.path, "state", name))
        for name in unexpected:
            ctx.report.unexpected((*self.path, "state", name))
        if unexpected and any(name.startswith(LOOSE) for name in missing):
            ctx.report.hint(
                "A parameter gets its name from its model. Prepare the model, or pass it in the same call as the "
                "optimizer."
            )
        return live.keys() & saved.keys()

    def _check_masters(self, masters: dict[Any, Any], names: set[str], ctx: LoadContext) -> None:
        self.masters = []
        self.unusable_masters = False
        for name, saved in masters.items():
            path = (*self.path, MASTERS, name)
            entry = ctx.engine.partitioned.get(id(self.known.get(name)))
            if name not in names:
                ctx.report.unexpected(path)
            elif entry is None or entry.rounded is None:
                self.unusable_masters = True
            elif ctx.report.fits(saved, entry.shard.shape, entry.shard.dtype, path):
                self.masters.append((saved, entry.shard, entry.rounded))

    def allocate(self, ctx: LoadContext) -> list[ReadItem]:
        reads = self.loader.allocate()
        self.options = ctx.place(self.options, dict(enumerate(self.live.groups)), reads, CPU)
        self.shared = ctx.place(self.shared, self.live.shared, reads)
        self.other = ctx.place(self.other, self.live.other, reads)
        self.skipped_masters = False

        def on_skip() -> None:
            self.skipped_masters = True

        return reads + [(saved, where_they_round(master, weights, on_skip)) for saved, master, weights in self.masters]

    def commit(self, ctx: LoadContext) -> None:
        skipped = bool(self.masters) and ctx.call.comm.maximum([self.skipped_masters])[0]
        claimed: set[int] = set()
        groups = [
            {**live, **{k: merge_option(live.get(k), v, claimed) for k, v in self.options.get(i, {}).items()}}
            for i, live in enumerate(self.live.groups)
        ]
        self.layout.write(OptimizerState(groups, self.loader.finish(), self.shared, self.other))
        self.layout.load_extras(self.header, masters_loaded=bool(self.masters) and not skipped)

        if skipped or self.unusable_masters:
            ctx.report.skipped((*self.path, MASTERS))
            ctx.warnings.append(
                "The optimizer's master weights were skipped where they do not round to the model's current weights. "
                "For an exact resume, load the model first and the optimizer second."
                if skipped
                else "The optimizer's master weights were skipped, since this job keeps none. The model has only the "
                "precision of the weights that it was given."
            )
        if not ctx.accelerator.sync_gradients:
            ctx.warnings.append(
                "An optimizer was loaded in the middle of gradient accumulation. The gradients accumulated so far stay "
                "where they are. Load where `accelerator.sync_gradients` is true, or clear them."
            )
