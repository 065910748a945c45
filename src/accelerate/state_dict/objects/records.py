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

from ..engines.base import Engine
from ..errors import UndescribedError
from ..format import subclass
from ..format.layout import Path, at
from ..transport.deliver import ReadItem
from .context import Context, LoadContext
from .report import wrong_slice


def record_of(ctx: Context, tensor: torch.Tensor, path: Path) -> tuple[Any, ...]:
    """For a tensor that `has_parts`: its record, with a shard for each part."""
    engine = ctx.engine
    try:
        # Also for a DTensor, since this raises for a part that has no data.
        own = subclass.take_apart(engine.local(tensor), engine.shard)
        return _dtensors().joined_record(engine, tensor) if engine.is_distributed(tensor) else own
    except (TypeError, ValueError, NotImplementedError) as error:
        raise type(error)(at(path, str(error))) from None


def empty_subclass(engine: Engine, tensor: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
    """Like `Engine.empty_like`, for a tensor that `has_parts`, and of the same class."""
    record = subclass.take_apart(engine.local(tensor))
    local = subclass.put_together(record, lambda part: engine.empty_like(part, part.dtype, device))
    return _dtensors().with_piece(tensor, local) if engine.is_distributed(tensor) else local


def is_alike(ctx: Context, saved: Any, live: Any) -> bool:
    """Whether the parts of the record `saved` can be copied into those of `live`."""
    with suppress(UndescribedError):
        return ctx.has_parts(live) and not live.is_meta and not subclass.difference(saved, record_of(ctx, live, ()))
    return False


def place_record(
    ctx: LoadContext, saved: Any, like: Any, device: torch.device, path: Path, reads: list[ReadItem]
) -> torch.Tensor:
    """A new tensor for the record `saved`, sharded like the tensor `like` if there is one."""
    engine = ctx.engine
    for _, part in subclass.leaves(saved):
        if not (ctx.from_main or part.is_complete or engine.is_distributed(like) or ctx.has_parts(like)):
            raise wrong_slice(part, path)
    try:
        if is_alike(ctx, saved, like):
            new = empty_subclass(engine, like, device)
        elif engine.is_distributed(like):
            new = _dtensors().empty_record(engine, saved, like, device)
        else:
            new = subclass.empty(saved, device)
    except ValueError as error:
        raise type(error)(at(path, str(error))) from None
    reads += subclass.pair_parts(saved, record_of(ctx, new, path))
    return new


def _dtensors() -> Any:
    # Not every build of torch has DTensors.
    from ..engines.dtensor import pieces

    return pieces
