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

from collections.abc import Mapping
from typing import Any

from torch import nn

from ...format.layout import HEADER
from ...torch_adapter import module_versions
from ..base import LoadPlan, Section, Target
from ..context import Described, GetContext, LoadContext
from ..names import match_names
from .live import LiveModel
from .local import BoundModel, BoundModelPlan
from .masters import MasterWeights
from .packed import PackedPlan, PackedWeights
from .plan import ModelPlan
from .subclasses import SubclassPlan, SubclassWeights


class Live(
    PackedWeights,
    SubclassWeights,
    MasterWeights,
    LiveModel,
):
    """Each base adds a kind of weight to the last one."""


class Plan(
    PackedPlan,
    SubclassPlan,
    ModelPlan,
):
    """Likewise."""


class ModelTarget(Target):
    kind = "model"
    types = nn.Module
    passed_as = "a model"
    has_header = False
    needs_refresh = True
    local_keys = frozenset({"weights", "scales", "others"})

    def describe(self, ctx: GetContext) -> Described:
        return Live(self.obj, self.path, ctx).describe(ctx)

    def check(self, section: Section, ctx: LoadContext) -> LoadPlan:
        live = Live(self.obj, self.path, ctx, ctx.device)
        return Plan(live, self._by_bare_name(section, live), _versions(section.state, live), ctx)

    def describe_local(self, ctx: GetContext) -> dict[str, Any]:
        return BoundModel(self.obj, self.path, ctx).describe_local(ctx)

    def check_local(self, saved: dict[str, Any], reason: str, ctx: LoadContext) -> LoadPlan:
        ctx.report.hint(f"The state was bound to its partitioning since: {reason}")
        return BoundModelPlan(BoundModel(self.obj, self.path, ctx, ctx.device), saved, ctx)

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


def _versions(state: Any, live: LiveModel) -> list[Any]:
    """
    Load code asks for the version of the class that saved each module. A module's own `state_dict` says. Any other dict
    is most likely current, and otherwise from before versions were kept, which is what torch takes it for.
    """
    saved = module_versions(state)
    if not (isinstance(saved, Mapping) and isinstance(live.versions, Mapping)):
        return [live.versions, None]
    by_name: dict[str, Any] = {live.index.bare(f"{key}."): entry for key, entry in saved.items() if key}
    by_name.setdefault("", saved.get("", {}))
    versions = {}
    for key, now in live.versions.items():
        name = live.index.bare(f"{key}." if key else "")
        versions[key] = dict(by_name[name] if name in by_name else now)
    return [versions]
