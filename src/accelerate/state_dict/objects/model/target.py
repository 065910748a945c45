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
"""Connects a model to a get and a load, and brings the keys of a saved state to the model's bare names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from ...format.layout import HEADER, TRAINABLE_ONLY, show
from ...format.placements import with_header
from ...torch_adapter import module_versions
from ..base import LoadPlan, Section, Target
from ..context import Described, GetContext, LoadContext
from ..names import match_names
from .hooks import Versions
from .live import LiveModel
from .local import LocalModelPlan, describe_local_model
from .plan import ModelPlan
from .ties import UNTIE, UntiePlan


class ModelTarget(Target):
    kind = "model"
    types = nn.Module
    passed_as = "a model"
    has_header = False
    needs_refresh = True
    local_keys = frozenset({"weights", "scales", "others"})

    def describe(self, ctx: GetContext) -> Described:
        live = LiveModel(self.obj, self.path, ctx)
        # Tied names share a weight. Casting each weight once keeps them tied.
        cast = {weight: weight.cast(ctx.dtype) for weight in live.weight_of.values()} if ctx.dtype else {}
        leaves = {name: cast[weight] if cast else weight.leaf for name, weight in live.weights.items()}
        described = ctx.describe({name: v for name, v in live.entries.items() if name not in leaves}, self.path)
        described.state = {name: leaves[name] if name in leaves else described.state[name] for name in live.entries}
        if len(live.entries) < len(live.keys):
            described.header[TRAINABLE_ONLY] = {show(self.path): True}
            if not self.path:
                # A model that is the only target has no dict around it to hold the header.
                described.state = with_header(described.state, described.header)
        return described

    def check(self, section: Section, ctx: LoadContext) -> LoadPlan:
        live = LiveModel(self.obj, self.path, ctx)
        saved = self._by_bare_name(section, live)
        untied = UntiePlan(live, saved, section.header.get(UNTIE, {}), ctx)
        return ModelPlan(live, saved, _versions(section.state, live), untied, ctx)

    def describe_local(self, ctx: GetContext) -> dict[str, Any]:
        return describe_local_model(LiveModel(self.obj, self.path, ctx), ctx)

    def check_local(self, saved: dict[str, Any], reason: str, ctx: LoadContext) -> LoadPlan:
        ctx.report.hint(f"The state was bound to its partitioning since: {reason}")
        return LocalModelPlan(LiveModel(self.obj, self.path, ctx), saved, ctx)

    def _by_bare_name(self, section: Section, live: LiveModel) -> dict[Any, Any]:
        state = section.state
        if not isinstance(state, Mapping):
            raise self.wrong_section(section)
        keys = [key for key in state if key != HEADER]
        # A state that came from the wrapped model's own `state_dict` also has the prefixes of wrappers further inside.
        own = {key: name for name, key in live.keys.items()}
        if all(key in own for key in keys) and not all(key in live.keys for key in keys):
            return {own[key]: state[key] for key in keys}
        saved = {name: state[key] for key, name in match_names(keys, live.keys, self.path).items()}
        # With no key of the model's and with containers among its values, this is most likely a whole checkpoint.
        is_nested = (isinstance(value, (Mapping, list)) for value in saved.values())
        if not any(name in live.keys for name in saved) and any(is_nested):
            raise self.wrong_section(section)
        return saved


def _versions(state: Mapping[str, Any], live: LiveModel) -> list[Versions]:
    """
    The module versions that `state` may have been saved with, likeliest first. A load hook goes by these to upgrade old
    states. A dict that came from a module's own `state_dict` has them attached. Any other dict is most likely current,
    and otherwise from before torch kept versions.
    """
    saved = module_versions(state)
    if not (isinstance(saved, Mapping) and saved.keys() - {HEADER} and isinstance(live.versions, Mapping)):
        return [live.versions, None]
    by_name: dict[str, Any] = {live.index.bare(f"{key}."): entry for key, entry in saved.items() if key}
    by_name.setdefault("", saved.get("", {}))
    versions = {}
    for key, now in live.versions.items():
        name = live.index.bare(f"{key}." if key else "")
        versions[key] = dict(by_name[name] if name in by_name else now)
        # An earlier `load_state_dict(state, assign=True)` leaves this behind, and it would replace the parameters.
        versions[key].pop("assign_to_params_buffers", None)
    return [versions]
