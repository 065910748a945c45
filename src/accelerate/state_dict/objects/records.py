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
"""Live tensor subclasses and their records. Where one is a DTensor's local tensor, the record is that of the whole."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch

from ..errors import NotReshardableError
from ..format import subclass
from ..format.layout import Path, at
from ..transport.deliver import ReadItem
from .context import Context, LoadContext
from .report import wrong_slice


def is_alike(ctx: Context, saved: Any, live: Any) -> bool:
    """Whether the parts of the record `saved` can be copied into those of `live`."""
    with suppress(NotReshardableError):
        return (
            ctx.engine.tensors.has_parts(live)
            and not live.is_meta
            and not subclass.difference(saved, ctx.composite(live, ()))
        )
    return False


def place_record(
    ctx: LoadContext, saved: Any, like: Any, device: torch.device, path: Path, reads: list[ReadItem]
) -> torch.Tensor:
    """A new tensor for the record `saved`, sharded like the tensor `like` if there is one."""
    engine = ctx.engine
    for part in saved.leaves().values():
        if not (
            ctx.from_main
            or part.is_complete
            or engine.tensors.is_distributed(like)
            or ctx.engine.tensors.has_parts(like)
        ):
            raise wrong_slice(part, path)
    try:
        if is_alike(ctx, saved, like):
            new = engine.tensors.empty_subclass_like(like, device)
        else:
            new = engine.tensors.empty_subclass(saved, like, device)
    except ValueError as error:
        raise type(error)(at(path, str(error))) from None
    reads += subclass.pair_parts(saved, ctx.composite(new, path))
    return new
