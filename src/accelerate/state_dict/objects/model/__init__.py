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
"""A model's state: `{name: tensor}`, with the bare model's names."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from ... import torch_adapter
from ...engines.base import Partitioned, swapped
from ...format.layout import HEADER, Path, at
from ...format.tree import is_dense
from ...geometry.shard import CPU, SavedTensor, Shard, whole_shard
from ...torch_adapter import EXTRA_STATE, load_post_hooks, load_pre_hooks, own_parameters
from ..base import LoadPlan, Section, Target
from ..context import Context, GetContext, LoadContext, ReadItem
from ..masters import unless_they_round
from ..names import match_names
from ..report import same_values


class LiveModel:
    """A model's own `state_dict` by bare name, uncopied, and where its tensors' data is."""

    def __init__(self, model: nn.Module, path: Path, ctx: Context) -> None:
        inner = ctx.engine.unwrapped(model)
        # A wrapper would drop what an overridden `state_dict` returns, and never call such a `load_state_dict`.
        self.module = inner if _overrides(inner, "state_dict") or _overrides(inner, "load_state_dict") else model
        self.index = index = ctx.index(self.module)
        with ctx.engine.exposed(self.module):
            own = self.module.state_dict(**_if_accepted(self.module.state_dict, keep_vars=True))
        self.versions = torch_adapter.module_versions(own)
        # The model's own key for each bare name.
        self.keys = {index.bare(key): key for key in own}
        # The ids of its parameters and buffers. Any other tensor among the entries was made by a state-dict hook.
        self.own_tensors = set(map(id, [*index.parameters.values(), *index.buffers.values()]))
        self.entries = {name: own[key] for name, key in self.keys.items()}
        if ctx.trainable_only:
            self.entries = {name: value for name, value in self.entries.items() if self._is_trained(name, value)}
        self.shards = self._shards(path, ctx)

    def _is_trained(self, name: str, value: Any) -> bool:
        if name.endswith(EXTRA_STATE):
            return True
        if id(value) not in self.own_tensors:
            value = self.index.parameters.get(name, self.index.buffers.get(name))
        return value.requires_grad if isinstance(value, nn.Parameter) else value is not None

    def _shards(self, path: Path, ctx: Context) -> dict[str, Shard]:
        """A shard for each weight and buffer. Tied names share one."""
        partitioned, is_distributed = ctx.engine.partitioned, ctx.engine.is_distributed
        by_tensor: dict[int, Shard] = {}
        shards = {}
        for name, value in self.entries.items():
            key = id(value)
            if key not in by_tensor:
                if key in partitioned:
                    by_tensor[key] = partitioned[key].shard
                elif not (is_distributed(value) or is_dense(value)) or name.endswith(EXTRA_STATE):
                    continue
                elif partitioned and key not in self.own_tensors and value.is_meta:
                    raise NotImplementedError(
                        at(
                            (*path, name),
                            "a state-dict hook computes this from a parameter that the engine keeps in flat slices. "
                            "Hooks may rename or drop such parameters. Convert their values in the result instead.",
                        )
                    )
                else:
                    by_tensor[key] = ctx.shard(value, path, name)
            shards[name] = by_tensor[key]
        return shards


class ModelTarget(Target):
    kind = "model"
    has_header = False

    def describe(self, ctx: GetContext) -> dict[str, Any]:
        live = LiveModel(self.obj, self.path, ctx)
        shards = live.shards
        if ctx.dtype is not None:
            cast = {id(shard): shard.astype(ctx.dtype) for shard in shards.values() if shard.dtype.is_floating_point}
            shards = {name: cast.get(id(shard), shard) for name, shard in shards.items()}
        return {
            name: shards[name] if name in shards else ctx.describe(value, (*self.path, name), plain=False)
            for name, value in live.entries.items()
        }

    def check(self, section: Section, ctx: LoadContext) -> LoadPlan:
        live = LiveModel(self.obj, self.path, ctx)
        saved = self._by_bare_name(section, live)
        report = ctx.report

        first: dict[int, tuple[str, SavedTensor]] = {}
        accepted = {}
        for name, value in saved.items():
            path = (*self.path, name)
            if name not in live.entries:
                report.unexpected(path)
            elif name not in live.shards:
                ctx.check_counterparts(value, live.entries[name], path)
                accepted[name] = value
            elif report.fits(value, live.shards[name].shape, live.shards[name].dtype, path):
                twin, chosen = first.setdefault(id(live.shards[name]), (name, value))
                if chosen is not value and not same_values(chosen, value):
                    report.mismatch(
                        path,
                        f"is tied to {twin!r} here, but the state has different values for the two. Untie them in the "
                        "model, or remove the one that is not meant.",
                    )
        # A tied weight needs only one of its names, which is all that safetensors files have.
        for name, shard in live.shards.items():
            if id(shard) in first:
                accepted[name] = first[id(shard)][1]
        missing = [name for name in live.entries if name not in accepted and name not in saved]
        for name in missing:
            report.missing((*self.path, name))
        if missing and not any(getattr(live.entries[name], "requires_grad", True) for name in missing):
            if any(name in live.index.parameters for name in missing):
                report.hint("If the state was taken with `trainable_only=True`, load it with the same option.")
        return ModelPlan(live, accepted)

    def _by_bare_name(self, section: Section, live: LiveModel) -> dict[Any, Any]:
        state = section.state
        if not isinstance(state, Mapping):
            raise self.wrong_section(section)
        keys = [key for key in state if key != HEADER]
        # The model's own keys also have the prefixes of wrappers further inside.
        own = {key: name for name, key in live.keys.items()}
        if all(key in own for key in keys) and not all(key in live.keys for key in keys):
            return {own[key]: state[key] for key in keys}
        saved = {name: state[key] for key, name in match_names(keys, live.keys, self.path).items()}
        if not any(name in live.keys for name in saved) and any(
            isinstance(v, (Mapping, list)) for v in saved.values()
        ):
            raise self.wrong_section(section)
        return saved


class ModelPlan(LoadPlan):
    """
    Tensors are written in place. Only what a user's load hook is to see, or what a state-dict hook made, is staged in
    a tensor of its own, and handed to the model's `load_state_dict`.
    """

    needs_refresh = True

    def __init__(self, live: LiveModel, saved: dict[str, Any]) -> None:
        self.live = live
        self.saved = saved
        # What the model's `load_state_dict` is given, by bare name, or `None` if it need not run.
        self.incoming: dict[str, Any] | None = None
        # For each partitioned parameter that a hook will see: a whole one to show in its place.
        self.wholes: list[tuple[Partitioned, nn.Parameter]] = []

    def allocate(self, ctx: LoadContext) -> list[ReadItem]:
        live, partitioned = self.live, ctx.engine.partitioned
        has_hooks, hooked = self._hooked(partitioned)
        keeps_masters = ctx.engine.keeps_masters(live.module)
        reads: list[ReadItem] = []
        by_tensor: dict[int, Any] = {}
        incoming = {}
        for name, saved in self.saved.items():
            value = live.entries[name]
            key = id(value)
            if name not in live.shards:
                incoming[name] = ctx.place(saved, value, reads)
                continue
            if key not in by_tensor:
                by_tensor[key], shard = value, live.shards[name]
                entry = partitioned.get(key)
                if entry and key in hooked:
                    by_tensor[key] = torch.empty(saved.shape, dtype=saved.dtype, device=CPU)
                    shard = whole_shard(by_tensor[key])
                elif key in hooked or key not in live.own_tensors:
                    by_tensor[key] = ctx.engine.empty_like(value, saved.dtype)
                    shard = ctx.engine.shard(by_tensor[key])
                elif keeps_masters and entry and entry.rounded and entry.rounded.dtype == saved.dtype:
                    shard = unless_they_round(shard, saved.dtype)
                reads.append((saved, shard))
            incoming[name] = by_tensor[key]
        self.wholes = [(partitioned[key], _as_whole(partitioned[key])) for key in hooked if key in partitioned]
        if has_hooks or any(
            name not in live.shards or new is not live.entries[name] for name, new in incoming.items()
        ):
            self.incoming = incoming
        return reads

    def _hooked(self, partitioned: Mapping[int, Partitioned]) -> tuple[bool, set[int]]:
        """Whether the user has code that runs in a load, and the ids of the tensors that must be staged for it."""
        live = self.live
        before = tuple(prefix for prefix, module in live.index.modules if _sees_incoming(module))
        after = tuple(prefix for prefix, module in live.index.modules if _foreign(load_post_hooks(module)))
        if _overrides(live.module, "load_state_dict"):
            before = ("",)
        hooked = {
            id(value)
            for name, value in (live.entries.items() if before or after else ())
            if name.startswith(before) or (name.startswith(after) and id(value) in partitioned)
        }
        if partitioned and any(id(live.entries[name]) not in live.own_tensors for name in self.saved):
            # A state-dict hook has converted a parameter. The load hook that converts it back would write only the
            # model's working copy, and the next step would restore that from the old master weights.
            unlisted = live.own_tensors.difference(map(id, live.entries.values()))
            hooked.update(key for key in unlisted if key in partitioned and not partitioned[key].stand_in.is_meta)
        return bool(before or after), hooked

    def commit(self, ctx: LoadContext) -> None:
        if self.incoming is None:
            return
        live, model = self.live, self.live.module
        state = {live.keys[name]: value for name, value in self.incoming.items()}
        state = torch_adapter.with_module_versions(state, live.versions)
        swaps = [
            (own_parameters(module), name, whole) for entry, whole in self.wholes for module, name in entry.holders
        ]
        with ctx.engine.exposed(model), swapped(swaps):
            outcome = model.load_state_dict(state, **_if_accepted(model.load_state_dict, strict=False))
        for entry, whole in self.wholes:
            for box, view in zip(entry.shard.boxes, entry.shard.views):
                view.copy_(whole_shard(whole).view(box))

        # An entry that a hook renamed and copied can only get back to its parameter through a load hook.
        copied = {live.keys[name] for name, value in self.incoming.items() if value is not live.entries[name]}
        unused = [key for key in getattr(outcome, "unexpected_keys", ()) if key in copied]
        if unused and any(live.index.bare(key) not in live.keys for key in outcome.missing_keys):
            raise RuntimeError(
                f"The model's `load_state_dict` does not take back {unused[:8]}, which its `state_dict` gives. A hook "
                "that renames entries needs a load hook that undoes it."
            )

    def refresh(self, ctx: LoadContext) -> None:
        ctx.engine.after_model_load(self.live.module)


def _overrides(model: nn.Module, method: str) -> bool:
    return getattr(getattr(model, method), "__func__", None) is not getattr(nn.Module, method)


def _if_accepted(method: Callable[..., Any], **options: Any) -> dict[str, Any]:
    """An override need not take the options of torch's method."""
    parameters = inspect.signature(method).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in options.items() if takes_any or name in parameters}


def _as_whole(entry: Partitioned) -> nn.Parameter:
    """A parameter for hooks to load into, which starts with this process's part of the current values."""
    whole = torch.zeros(entry.shard.shape, dtype=entry.shard.dtype, device=CPU)
    for box, view in zip(entry.shard.boxes, entry.shard.views):
        whole_shard(whole).view(box).copy_(view)
    return nn.Parameter(whole, entry.stand_in.requires_grad)


def _sees_incoming(module: nn.Module) -> bool:
    method = torch_adapter.own_load_method(module)
    return _foreign(load_pre_hooks(module)) or (method is not None and _foreign({0: method}))


def _foreign(hooks: Mapping[int, Any]) -> bool:
    """Whether any of `hooks` is more than torch's bookkeeping for wrappers and for older checkpoints."""
    for hook in hooks.values():
        if not (getattr(hook, "__module__", None) or "").startswith(("torch.distributed.", "torch.nn.modules.")):
            return True
    return False
