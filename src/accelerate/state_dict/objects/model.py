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
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from ..engines.base import Partitioned, swapped
from ..format.layout import HEADER, at
from ..format.tree import is_dense
from ..geometry.shard import CPU, SavedTensor, Shard, whole_shard
from .base import Section, Target
from .context import Context, GetContext, LoadContext, ReadItem
from .masters import unless_they_round
from .names import match_names
from .report import same_values


_EXTRA_STATE = "_extra_state"


class ModelTarget(Target):
    """
    Tensors are read and written in place. Only what a user's load hook is to see, or what a state-dict hook made, is
    loaded into a tensor of its own first, and handed to the model's `load_state_dict`.
    """

    kind = "model"
    has_header = False

    def _read(self, ctx: Context) -> dict[str, Any]:
        """The model's own `state_dict` by bare name, uncopied."""
        inner = ctx.engine.unwrapped(self.obj)
        if _overrides(inner, "state_dict") or _overrides(inner, "load_state_dict"):
            # A wrapper would drop what the first returns, and never call the second.
            self.obj = inner
        self.index = index = ctx.index(self.obj)
        with ctx.engine.exposed(self.obj):
            own = self.obj.state_dict(**_if_accepted(self.obj.state_dict, keep_vars=True))
        self.metadata = getattr(own, "_metadata", None)
        self.keys = {index.bare(key): key for key in own}
        entries = {name: own[key] for name, key in self.keys.items()}
        self.live = set(map(id, [*index.parameters.values(), *index.buffers.values()]))
        if not ctx.trainable_only:
            return entries

        def is_kept(name: str, value: Any) -> bool:
            tensor = value if id(value) in self.live else index.parameters.get(name, index.buffers.get(name))
            return tensor.requires_grad if isinstance(tensor, nn.Parameter) else tensor is not None

        return {name: v for name, v in entries.items() if is_kept(name, v) or name.endswith(_EXTRA_STATE)}

    def _shards(self, entries: dict[str, Any], ctx: Context) -> dict[str, Shard]:
        """A shard for each weight and buffer. Tied names share one."""
        partitioned, is_distributed = ctx.engine.partitioned, ctx.engine.is_distributed
        by_tensor: dict[int, Shard] = {}
        shards = {}
        for name, value in entries.items():
            key = id(value)
            if key not in by_tensor:
                if key in partitioned:
                    by_tensor[key] = partitioned[key].shard
                elif not (is_distributed(value) or is_dense(value)) or name.endswith(_EXTRA_STATE):
                    continue
                elif partitioned and key not in self.live and value.is_meta:
                    raise NotImplementedError(
                        at(
                            (*self.path, name),
                            "a state-dict hook computes this from a parameter that the engine keeps in flat slices. "
                            "Hooks may rename or drop such parameters. Convert their values in the result instead.",
                        )
                    )
                else:
                    by_tensor[key] = ctx.shard(value, self.path, name)
            shards[name] = by_tensor[key]
        return shards

    def describe(self, ctx: GetContext) -> dict[str, Any]:
        entries = self._read(ctx)
        shards = self._shards(entries, ctx)
        if ctx.dtype is not None:
            cast = {id(shard): shard.astype(ctx.dtype) for shard in shards.values() if shard.dtype.is_floating_point}
            shards = {name: cast.get(id(shard), shard) for name, shard in shards.items()}
        return {
            name: shards[name] if name in shards else ctx.describe(value, (*self.path, name), plain=False)
            for name, value in entries.items()
        }

    def check(self, section: Section, ctx: LoadContext) -> bool:
        self.entries = self._read(ctx)
        self.shards = self._shards(self.entries, ctx)
        saved = self._by_bare_name(section)
        report = ctx.report

        first: dict[int, tuple[str, SavedTensor]] = {}
        self.saved = {}
        for name, value in saved.items():
            path = (*self.path, name)
            if name not in self.entries:
                report.unexpected(path)
            elif name not in self.shards:
                ctx.check_counterparts(value, self.entries[name], path)
                self.saved[name] = value
            elif report.fits(value, self.shards[name].shape, self.shards[name].dtype, path):
                twin, chosen = first.setdefault(id(self.shards[name]), (name, value))
                if chosen is not value and not same_values(chosen, value):
                    report.mismatch(
                        path,
                        f"is tied to {twin!r} here, but the state has different values for the two. Untie them in the "
                        "model, or remove the one that is not meant.",
                    )
        # A tied weight needs only one of its names, which is all that safetensors files have.
        for name, shard in self.shards.items():
            if id(shard) in first:
                self.saved[name] = first[id(shard)][1]
        missing = [name for name in self.entries if name not in self.saved and name not in saved]
        for name in missing:
            report.missing((*self.path, name))
        if missing and not any(getattr(self.entries[name], "requires_grad", True) for name in missing):
            if any(name in self.index.parameters for name in missing):
                report.hint("If the state was taken with `trainable_only=True`, load it with the same option.")
        return True

    def _by_bare_name(self, section: Section) -> dict[Any, Any]:
        state = section.state
        if not isinstance(state, Mapping):
            raise self.wrong_section(section)
        keys = [key for key in state if key != HEADER]
        # The model's own keys also have the prefixes of wrappers further inside.
        own = {key: name for name, key in self.keys.items()}
        if all(key in own for key in keys) and not all(key in self.keys for key in keys):
            return {own[key]: state[key] for key in keys}
        saved = {name: state[key] for key, name in match_names(keys, self.keys, self.path).items()}
        if not any(name in self.keys for name in saved) and any(
            isinstance(v, (Mapping, list)) for v in saved.values()
        ):
            raise self.wrong_section(section)
        return saved

    def allocate(self, ctx: LoadContext) -> list[ReadItem]:
        before = tuple(prefix for prefix, module in self.index.modules if _sees_incoming(module))
        after = tuple(prefix for prefix, module in self.index.modules if _foreign(module._load_state_dict_post_hooks))
        if _overrides(self.obj, "load_state_dict"):
            before = ("",)
        partitioned = ctx.engine.partitioned
        hooked = {
            id(value)
            for name, value in (self.entries.items() if before or after else ())
            if name.startswith(before) or (name.startswith(after) and id(value) in partitioned)
        }
        if partitioned and any(id(self.entries[name]) not in self.live for name in self.saved):
            # A load hook would write a parameter that a state-dict hook has converted to its working copy alone.
            unlisted = self.live.difference(map(id, self.entries.values()))
            hooked.update(key for key in unlisted if key in partitioned and not partitioned[key].stand_in.is_meta)
        keeps_masters = ctx.engine.keeps_masters(self.obj)

        reads: list[ReadItem] = []
        incoming: dict[int, Any] = {}
        self.incoming = {}
        for name, saved in self.saved.items():
            value = self.entries[name]
            key = id(value)
            if name not in self.shards:
                self.incoming[name] = ctx.place(saved, value, reads)
                continue
            if key not in incoming:
                incoming[key], shard = value, self.shards[name]
                entry = partitioned.get(key)
                if entry and key in hooked:
                    incoming[key] = torch.empty(saved.shape, dtype=saved.dtype, device=CPU)
                    shard = whole_shard(incoming[key])
                elif key in hooked or key not in self.live:
                    incoming[key] = ctx.engine.empty_like(value, saved.dtype)
                    shard = ctx.engine.shard(incoming[key])
                elif keeps_masters and entry and entry.rounded and entry.rounded.dtype == saved.dtype:
                    shard = unless_they_round(shard, saved.dtype)
                reads.append((saved, shard))
            self.incoming[name] = incoming[key]
        self.wholes = [(partitioned[key], _as_whole(partitioned[key])) for key in hooked if key in partitioned]
        self.needs_own_load = bool(before or after) or any(
            name not in self.shards or value is not self.entries[name] for name, value in self.incoming.items()
        )
        return reads

    def commit(self, ctx: LoadContext) -> None:
        if not self.needs_own_load:
            return
        state = OrderedDict((self.keys[name], value) for name, value in self.incoming.items())
        state._metadata = self.metadata  # type: ignore[attr-defined]
        swaps = [(module._parameters, name, whole) for entry, whole in self.wholes for module, name in entry.holders]
        with ctx.engine.exposed(self.obj), swapped(swaps):
            outcome = self.obj.load_state_dict(state, **_if_accepted(self.obj.load_state_dict, strict=False))
        for entry, whole in self.wholes:
            for box, view in zip(entry.shard.boxes, entry.shard.views):
                view.copy_(whole_shard(whole).view(box))

        # An entry that a hook renamed and copied can only get back to its parameter through a load hook.
        copied = {self.keys[name] for name, value in self.incoming.items() if value is not self.entries[name]}
        unused = [key for key in getattr(outcome, "unexpected_keys", ()) if key in copied]
        if unused and any(self.index.bare(key) not in self.keys for key in outcome.missing_keys):
            raise RuntimeError(
                f"The model's `load_state_dict` does not take back {unused[:8]}, which its `state_dict` gives. A hook "
                "that renames entries needs a load hook that undoes it."
            )

    def needs_refresh(self, ctx: LoadContext) -> bool:
        return ctx.engine.overrides("after_model_load")

    def refresh(self, ctx: LoadContext) -> None:
        ctx.engine.after_model_load(self.obj)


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
    method = type(module)._load_from_state_dict
    return _foreign(module._load_state_dict_pre_hooks) or (
        method is not nn.Module._load_from_state_dict and _foreign({0: method})
    )


def _foreign(hooks: Mapping[int, Any]) -> bool:
    """Whether any of `hooks` is more than torch's bookkeeping for wrappers and for older checkpoints."""
    for hook in hooks.values():
        if not (getattr(hook, "__module__", None) or "").startswith(("torch.distributed.", "torch.nn.modules.")):
            return True
    return False
