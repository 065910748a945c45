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
Lines up the parameter groups of an optimizer whose processes hold different parameters. DeepSpeed drops a group that is
empty on a pipeline stage, so the same position need not be the same group on two processes.
"""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any

from ..format.sample import sample
from ..format.tree import rebuild
from ..transport.call import Call


def align_groups(groups: list[dict[str, Any]], call: Call) -> None:
    """Add an empty group for each that only other processes have. Groups go by their options. Runs on every process."""
    with call.step() as step:
        options = [{**group, "params": []} for group in groups]
        keys = [sample(group) + repr(rebuild(group, lambda *_: None)) for group in options]
        step.compare, blob = repr(keys), pickle.dumps((keys, options))
    if not step.differs:
        return
    all_keys, all_options = zip(*map(pickle.loads, call.comm.all_gather(blob)))
    empty = {key: group for each in zip(all_keys, all_options) for key, group in zip(*each)}
    own = list(zip(keys, groups))
    groups[:] = [
        own.pop(0)[1] if own and own[0][0] == key else {**empty[key], "params": []} for key in _interleave(all_keys)
    ]


def _interleave(lists: Sequence[Sequence[str]]) -> list[str]:
    """A short list that has the items of each of `lists` in their order."""
    common: list[str] = []
    for keys in sorted(lists, key=len, reverse=True):
        position = 0
        for i, key in enumerate(keys):
            if key in common[position:]:
                position = common.index(key, position)
            else:
                position = next((j for j in range(position, len(common)) if common[j] in keys[i:]), len(common))
                common.insert(position, key)
            position += 1
    return common
