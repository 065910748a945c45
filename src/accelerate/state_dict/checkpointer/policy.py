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
"""When to save and what to keep. These functions touch no file and no other process."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta


@dataclass(frozen=True)
class Policy:
    """The arguments of `Checkpointer` that have these names."""

    every: int | timedelta | None
    keep: int | None
    keep_best: int

    def __post_init__(self) -> None:
        is_period = isinstance(self.every, timedelta) and self.every > timedelta(0)
        if not (self.every is None or is_period or _is_count(self.every, 1)):
            raise ValueError(
                f"`every` must be a positive number of optimizer steps, a `timedelta` or `None`, not {self.every!r}."
            )
        if not (self.keep is None or _is_count(self.keep, 1)):
            raise ValueError(f"`keep` must be an integer from 1 up, or `None` to keep all saves, not {self.keep!r}.")
        if not _is_count(self.keep_best, 0):
            raise ValueError(f"`keep_best` must be an integer from 0 up, not {self.keep_best!r}.")

    def time_is_up(self, seconds_since_save: float) -> bool:
        return isinstance(self.every, timedelta) and seconds_since_save >= self.every.total_seconds()

    def steps_are_up(self, step: int, saved_step: int) -> bool:
        """Saves stay on the multiples of `every`, also after a save that came late or between two multiples."""
        return isinstance(self.every, int) and step // self.every > saved_step // self.every

    def steps_to_keep(self, metrics: Mapping[int, float | None]) -> set[int]:
        """`metrics` has the step of each complete save, with its metric. Of equal metrics the earlier is the better."""
        newest = sorted(metrics, reverse=True)[: self.keep]
        ranked = sorted((value, step) for step, value in metrics.items() if not (value is None or math.isnan(value)))
        return {*newest, *(step for _, step in ranked[: self.keep_best])}


def _is_count(value: object, least: int) -> bool:
    return type(value) is int and value >= least
