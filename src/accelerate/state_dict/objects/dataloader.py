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
"""A prepared dataloader as a target."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ...data_loader_state.checkpoint import capture, is_dataloader, plan_restore
from ..errors import ProcessCountError, StateMismatchError
from ..format.layout import Path, at
from ..format.tree import rebuild
from .base import CallPlan, LoadPlan, PerProcessTarget, Section
from .context import GetContext, LoadContext


# Starts the tuple that stands for a NumPy value: a dataset must get an array back, and `weights_only` refuses one.
_NUMPY = "_accelerate.numpy"


class DataLoaderTarget(PerProcessTarget):
    kind = "dataloader"
    passed_as = "a prepared dataloader"
    load_order = 3
    needs_values = True

    @classmethod
    def takes(cls, obj: Any) -> bool:
        return is_dataloader(obj)

    def entry(self, ctx: GetContext) -> Any:
        return ctx.describe(rebuild(capture(self.obj, ctx.warnings), _pack, self.path), self.path, plain=False)

    def scattered_dict(self, state: Any) -> Any:
        return state

    def check(self, section: Section, ctx: LoadContext) -> LoadPlan | None:
        entries = [self.saved_entry(section, rank) for rank in range(self.saved_count(section))]
        entries = rebuild(entries, _unpack, self.path, stop=_is_packed)
        try:
            return CallPlan(plan_restore(self.obj, entries, ctx.rank, ctx.size, ctx.warnings))
        except ProcessCountError as error:
            self.refuse_count(str(error), ctx)
            return None
        except StateMismatchError as error:
            raise StateMismatchError(at(self.path, str(error))) from error


def _pack(value: Any, path: Path) -> Any:
    if not isinstance(value, (np.ndarray, np.generic)):
        return value
    array, is_scalar = np.asarray(value), isinstance(value, np.generic)
    if array.dtype.hasobject:
        return _NUMPY, None, array.shape, is_scalar, rebuild(array.ravel().tolist(), _pack, path)
    # As bytes, since tensors have no type for strings, dates or records.
    data = torch.from_numpy(np.frombuffer(array.tobytes(), np.uint8).copy())
    return _NUMPY, np.lib.format.dtype_to_descr(array.dtype), array.shape, is_scalar, data


def _is_packed(value: tuple[Any, ...]) -> bool:
    return len(value) == 5 and type(value[0]) is str and value[0] == _NUMPY


def _unpack(value: Any, path: Path) -> Any:
    if type(value) is not tuple:
        return value
    _, dtype, shape, is_scalar, data = value
    try:
        if dtype is None:
            array = np.fromiter(rebuild(data, _unpack, path, stop=_is_packed), object)
        else:
            array = np.frombuffer(data.cpu().numpy().tobytes(), np.lib.format.descr_to_dtype(dtype)).copy()
        return array.reshape(shape)[()] if is_scalar else array.reshape(shape)
    except (AttributeError, TypeError, ValueError) as error:
        raise StateMismatchError(at(path, f"is a damaged NumPy array: {error}")) from error
