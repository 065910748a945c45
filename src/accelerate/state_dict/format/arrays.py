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
Stores NumPy values so that they come back as they were.

A dataset's state must get its arrays back as arrays, and `torch.load(weights_only=True)` refuses those. So each is stored
as the tuple `(tag, dtype, shape, whether it is a scalar, data)`.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ..errors import StateMismatchError
from .layout import HEADER, Path, at
from .tree import rebuild


_NUMPY = f"{HEADER}.numpy"


def store_arrays(state: Any, path: Path) -> Any:
    return rebuild(state, _pack, path)


def restore_arrays(state: Any, path: Path) -> Any:
    return rebuild(state, _unpack, path, stop=_is_packed)


def _pack(value: Any, path: Path) -> Any:
    if not isinstance(value, (np.ndarray, np.generic)):
        return value
    array, is_scalar = np.asarray(value), isinstance(value, np.generic)
    if array.dtype.hasobject:
        return _NUMPY, None, array.shape, is_scalar, store_arrays(array.ravel().tolist(), path)
    # As bytes, since tensors have no type for strings, dates or records.
    data = torch.from_numpy(np.frombuffer(array.tobytes(), np.uint8).copy())
    return _NUMPY, np.lib.format.dtype_to_descr(array.dtype), array.shape, is_scalar, data


def _is_packed(value: object) -> bool:
    return type(value) is tuple and len(value) == 5 and type(value[0]) is str and value[0] == _NUMPY


def _unpack(value: Any, path: Path) -> Any:
    if not _is_packed(value):
        return value
    _, dtype, shape, is_scalar, data = value
    try:
        if dtype is None:
            array = np.fromiter(restore_arrays(data, path), object)
        else:
            array = np.frombuffer(data.cpu().numpy().tobytes(), np.lib.format.descr_to_dtype(dtype)).copy()
        return array.reshape(shape)[()] if is_scalar else array.reshape(shape)
    except (AttributeError, TypeError, ValueError) as error:
        raise StateMismatchError(at(path, f"is a damaged NumPy array: {error}")) from error
