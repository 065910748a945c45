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
"""Loading the sharded form: from each process's own dict, or from the list of all of them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, cast

from ..errors import StateMismatchError
from ..format.layout import Path
from ..format.placements import read_placements
from ..format.sharded import is_sharded, refuse_bare_part, unpack
from ..objects.base import Target
from ..transport.gather import union
from .placements import PlacementsSource
from .reconcile import Reconciling, options_and_counters
from .source import BaseSource


class ShardedSource(PlacementsSource):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # The sharded saves that it is from.
        self.save_ids: list[str] = []

    def split(self, node: Any, state: Any, path: Path, header: dict[str, Any], saved_path: Path) -> None:
        # A list of sharded dicts usually has one from each process. Against a list of targets it has one for each.
        unpacks = (isinstance(state, Mapping) or not isinstance(node, list)) and is_sharded(state)
        if unpacks:
            state, of_save = unpack(state, path, None if self.ctx.from_main else (self.ctx.rank, self.ctx.size))
            self.save_ids.append(str(of_save["save_id"]))
            self.placements += read_placements(of_save, state, path)
        if isinstance(state, Mapping):
            refuse_bare_part(state, path)
        hollow = len(self.hollow)
        super().split(node, state, path, header, saved_path)
        if unpacks:
            # Here an empty dict is what the process had, and not what a gather left it with.
            del self.hollow[hollow:]


class ShardedLoad(Reconciling):
    def compare_states(self, source: BaseSource, states: dict[Target, Any]) -> str:
        save_ids = cast(ShardedSource, source).save_ids
        if self.call.differs(repr(save_ids)):
            raise StateMismatchError(
                "The processes were given sharded dicts from different saves, and nothing was loaded."
            )
        if not save_ids:
            return super().compare_states(source, states)
        scattered = [target.scattered_dict(state) for target, state in states.items()]
        union(self.call, [entries if isinstance(entries, dict) else {} for entries in scattered], to_all=True)
        return options_and_counters(states)
