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
Finds out early what would otherwise spoil a save hours later: state that has no full form, a scheduler that is left out, or
a host that cannot hold the snapshot. The state is only described for this, and none of it is copied.
"""

from __future__ import annotations

import socket
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import psutil
import torch

from ...utils.other import convert_bytes
from ..errors import name_processes
from ..format.layout import at
from ..format.tree import rebuild
from ..geometry.boxes import volume
from ..objects.custom import ValueTarget
from ..objects.scheduler import unsaved_schedules
from ..pipeline.get import GetOptions, describe_everywhere
from ..pipeline.targets import open_call
from ..transport.call import without_autograd
from ..transport.result import shards_of


if TYPE_CHECKING:
    from ...accelerator import Accelerator

# By a hierarchy's controllers, which version 2 of cgroups leaves empty: where it is mounted, the files with the limit and
# the usage, and what the names of the statistics begin with.
_CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", ""),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


class Need(NamedTuple):
    """The bytes that one process has yet to allocate for its snapshot, and the free bytes under each limit that applies to that process."""

    snapshot: int
    free: dict[str, int]


@without_autograd()
def check_state(accelerator: Accelerator, obj: Any, form: str, trainable_only: bool, snapshot: Any) -> None:
    """Raises the same error on every process. `snapshot` is the last save's, whose memory the next will reuse."""
    options = GetOptions(form, trainable_only=trainable_only)
    call, targets = open_call(accelerator, "Checkpointer", vars(options), obj, options.check)
    try:
        described, _ = describe_everywhere(accelerator, call, targets, options)
    except NotImplementedError as error:
        if form == "sharded":
            raise
        why = "The processes do not share the `Checkpointer`'s folder, so it needs the full form. Give it one that they do."
        raise NotImplementedError(f"{error}\n{why}") from error

    with call.step():
        for target in targets.own:
            if isinstance(target, ValueTarget):
                why = (
                    "A `Checkpointer` would save this plain value as it was at the start, and could not set it. Keep it in "
                    "an object with `state_dict` and `load_state_dict`. For the step, use `global_step`."
                )
                raise TypeError(at(target.path, why))
        if unsaved := unsaved_schedules(targets.own, described.state):
            raise ValueError("\n".join(unsaved))
    held: dict[int, int] = {}
    rebuild(snapshot, lambda value, _: held.setdefault(id(value), value.nbytes) if type(value) is torch.Tensor else 0)
    growth = _snapshot_bytes(described.state, form, call.comm.rank) - sum(held.values())
    needs = call.exchange(lambda: Need(growth, free_memory()))
    call.comm.leave()
    require_memory(needs, form)


def _snapshot_bytes(described: Any, form: str, rank: int) -> int:
    shards = {shard for shard, _ in shards_of(described)}
    if form == "sharded":
        return sum(volume(box) * shard.dtype.itemsize for shard in shards for box in shard.boxes)
    return 0 if rank else sum(prod(shard.shape) * shard.dtype.itemsize for shard in shards)


def require_memory(needs: Sequence[Need], form: str) -> None:
    """`needs` has an item for each rank. The processes under one limit have to fit into it together."""
    ranks_under = defaultdict(list)
    for rank, need in enumerate(needs):
        for limit in need.free:
            ranks_under[limit].append(rank)
    for limit, ranks in ranks_under.items():
        needed, free = sum(needs[rank].snapshot for rank in ranks), max(needs[rank].free[limit] for rank in ranks)
        if needed > free:
            advice = "Give the job more memory, or save less, as with `trainable_only=True`."
            if form == "full":
                advice += " With a folder that all processes share, each would hold only its own part."
            raise MemoryError(
                f"A snapshot of the state takes {convert_bytes(needed)} of host memory on {name_processes(ranks)}, and "
                f"{limit} has {convert_bytes(free)} free. {advice}"
            )


def free_memory(root: Path = Path("/")) -> dict[str, int]:
    host = socket.gethostname()
    free = {host: psutil.virtual_memory().available + psutil.swap_memory().free}
    return free | {f"the cgroup {name} on {host}": room for name, room in _room_in_cgroups(root)}


def _room_in_cgroups(root: Path) -> Iterator[tuple[Path, int]]:
    """Containers and Slurm limit a job's memory through its cgroup or one above it, which the host's figures do not show."""
    membership = root / "proc/self/cgroup"
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controllers, own = line.split(":", 2)
        if controllers not in _CGROUPS:
            continue
        mount, limit_file, usage_file, prefix = _CGROUPS[controllers]
        for group in (Path(own), *Path(own).parents):
            folder = root / mount / group.relative_to("/")
            # A container sees only some of the groups, and a group with no limit has "max" in place of a number.
            with suppress(OSError, ValueError, KeyError):
                limit, usage = (int((folder / name).read_text()) for name in (limit_file, usage_file))
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                # The usage includes cached files, which the kernel drops when it needs the room.
                yield group, limit - usage + int(stats[f"{prefix}active_file"]) + int(stats[f"{prefix}inactive_file"])
