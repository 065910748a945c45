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
"""Lets the dataloader that `prepare` returns under DeepSpeed's sequence parallelism resume.

DeepSpeed's adapter takes one batch from each rank of a group, and then serves them one after the other, each cut along
the sequence. So the dataloader inside it is ahead of the training loop, by the micro-batches that the adapter still
holds. Those are saved with the dataloader's position.
"""

import weakref
from typing import Any

from deepspeed.runtime.sequence_parallel import ulysses_sp

from .hooks import Computed
from .structure import is_accelerate
from .tracker import tracker_of


class UlyssesSPDataLoaderAdapter(ulysses_sp.UlyssesSPDataLoaderAdapter):
    """DeepSpeed's adapter, with the members that a prepared dataloader has for resuming."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._tracker = None
        self._reopened = False
        if is_accelerate(self.dl, "DataLoaderShard", "DataLoaderDispatcher"):
            self._tracker = tracker_of(self.dl)
            self._tracker.adapter = weakref.ref(self)

    def __next__(self) -> object:
        # Gradient accumulation asks whether the dataloader is on its last batch. After a load from that batch no loop
        # over the dataloader is open to say so, while the loaded micro-batches are served.
        reopen = bool(self.micro_batches and self._tracker and self._tracker.ends_epoch(self.dl))
        if reopen and not self._reopened:
            self.dl.begin()
            self.dl.end_of_dataloader = True
        elif self._reopened and not reopen:
            self.dl.end()
        self._reopened = reopen
        return super().__next__()

    @Computed
    def iteration(self) -> int:
        """The epoch."""
        return self.dl.iteration

    @Computed
    def batches_yielded(self) -> int:
        """The number of micro-batches of epoch `iteration` that have been yielded, counting those before a resume."""
        return self.dl.batches_yielded * self.sp_world_size - len(self.micro_batches)

    def restart_epoch(self) -> None:
        """Gives up the position in the epoch, so that the next iteration starts from the first batch."""
        self.micro_batches.clear()
        self.dl.restart_epoch()
        self.iter = iter(self.dl)
