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
Under mixed precision an engine may step fp32 master weights, and give the model only rounded copies of them.

A get of the model stores the masters as its weights. An optimizer's state has them too if the call would otherwise lose
them: if the model is not in the call, or is cast to a smaller dtype.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ...format.layout import Path
from ...geometry.shard import Shard
from ...transport.deliver import ReadItem
from ..context import GetContext, LoadContext
from ..masters import where_they_round
from .live import LiveOptimizer


def describe_masters(live: LiveOptimizer, ctx: GetContext) -> dict[str, Shard]:
    """The master weights that the optimizer's state has to hold, by parameter name."""
    if not (partitioned := ctx.engine.partitioned):
        return {}
    in_call = {id(parameter) for model in ctx.models for parameter in ctx.index(model).parameters.values()}
    return {
        name: entry.shard.astype(entry.shard.dtype)
        for group in live.groups
        for name in group
        if (entry := partitioned.get(id(live.known[name]))) and entry.rounded
        if id(entry.stand_in) not in in_call or (ctx.dtype and ctx.dtype.itemsize < entry.shard.dtype.itemsize)
    }


@dataclass
class SavedMasters:
    """
    The master weights in a saved optimizer. They are written only where they round to the model's current weights:
    masters from another step would replace the model's weights at the next update.
    """

    path: Path
    reads: list[ReadItem] = field(default_factory=list)
    # Whether the state has masters for a parameter that has none in this job.
    unusable: bool = False
    # The paths of the masters that did not round to the weights, which shows only as their data arrives.
    stale: set[Path] = field(default_factory=set)

    def add(self, saved: Any, master: Shard, weights: Shard, path: Path, ctx: LoadContext) -> None:
        """Plan to read `saved` into `master`, whose rounded copy is `weights`, or report that it does not fit."""
        if ctx.report.fits(saved, master.shape, master.dtype, path):
            self.reads.append((saved, where_they_round(master, weights, partial(self.stale.add, path))))

    def finish(self, ctx: LoadContext) -> bool:
        """Warn of masters that were skipped, and return whether the job's masters are now the saved ones."""
        if self.stale or self.unusable:
            ctx.report.skipped(self.path)
            ctx.warnings.append(
                "The optimizer's master weights were skipped where they do not round to the model's current weights. "
                "For an exact resume, load the model first and the optimizer second."
                if self.stale
                else "The optimizer's master weights were skipped, since this job keeps none. The model has only the "
                "precision of the weights that it was given."
            )
        return bool(self.reads) and not self.stale
