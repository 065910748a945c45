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
What `read_state_dict` passes on to a load, beyond the public layout.

A checkpoint on disk may hold a tensor in pieces, which must not be joined before a process knows which part it needs.
And a reader knows things about the format that the load needs, such as which entries the format never has. The reader
notes those in the state's header.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..geometry.boxes import index_of, whole
from ..geometry.shard import CPU, Shard


# In a header: the entries that this kind of checkpoint may lack, such as the dataloaders in a folder from `save_state`.
# Under these entries, a load skips what only the state or only the job has, where it would otherwise raise.
OPTIONAL = "optional_keys"
# In the header of a model's weights: the library that may have renamed the weights when it saved them.
LIBRARY = "library"
TRANSFORMERS, PEFT = "transformers", "peft"
# In the header of a PEFT adapter: the options that scale its weights, such as `lora_alpha`.
SCALING = "scaling"


class StoredTensor(Shard):
    """A whole tensor whose boxes lie in one or more mapped files. Saving or copying it gives an ordinary tensor."""

    __slots__ = ()

    def full_tensor(self) -> torch.Tensor:
        """Its values, in new memory."""
        full, outer = torch.empty(self.shape, dtype=self.dtype, device=CPU), whole(self.shape)[0]
        for box, view in zip(self.boxes, self.views):
            full[index_of(box, outer)].copy_(view)
        return full

    def __reduce__(self) -> Any:
        return self.full_tensor().__reduce_ex__(2)

    def __repr__(self) -> str:
        return f"StoredTensor(shape={self.shape}, dtype={self.dtype}, pieces={len(self.boxes)})"


class LazyViews(Sequence[torch.Tensor]):
    """Views that `make` gives when they are used. Of all the pieces in a checkpoint, one process needs few."""

    __slots__ = ("length", "make")

    def __init__(self, length: int, make: Callable[[int], torch.Tensor]) -> None:
        self.length, self.make = length, make

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, i: Any) -> Any:
        return self.make(range(self.length)[i])


class ComputedViews(LazyViews):
    """These are no views of a file: `make` computes them, in new memory."""

    __slots__ = ()
