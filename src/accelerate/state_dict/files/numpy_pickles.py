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
Rebuilds NumPy's arrays and scalars of numbers from a pickle, as in a generator's state or a best score.

NumPy's own classes are not safe to allow: a pickle could give them the object dtype and any bytes, which they would
follow as pointers. The replacements here take only dtypes of numbers, and make the values with `frombuffer`.
"""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from ..format.stored import UnreadableEntry


class Unfinished(UnreadableEntry):
    """A pickle makes an array or a dtype first, and fills it in afterwards. The reader then puts `value` in its place."""

    __slots__ = ("value",)
    value: Any
    reason = "A NumPy array cannot be used while its file is being read."


class _DType(Unfinished):
    __slots__ = ()

    def __init__(self, code: str, *_: object) -> None:
        if not re.fullmatch(r"[biufc]\d+", code):
            raise ValueError(f"{code!r} is not a dtype of numbers.")
        self.value = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.value = self.value.newbyteorder(state[1])


class _Array(Unfinished):
    __slots__ = ()

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, is_fortran, data = state
        self.value = _numbers(dtype, data).reshape(shape, order="F" if is_fortran else "C").copy()


def _numbers(dtype: Any, data: bytes) -> np.ndarray:
    # The program may have allowed NumPy's own `dtype`. `frombuffer` refuses any that holds objects.
    return np.frombuffer(data, dtype.value if isinstance(dtype, _DType) else dtype)


def _scalar(dtype: Any, data: bytes) -> Any:
    return _numbers(dtype, data)[0]


# By the name in the pickle. NumPy 2 has renamed `core`, and an empty array has its data from a call of `bytes`.
REPLACEMENTS: dict[str, Any] = {
    "numpy.dtype": _DType,
    "numpy.ndarray": _Array,
    **{f"numpy.{core}.multiarray._reconstruct": _Array for core in ("core", "_core")},
    **{f"numpy.{core}.multiarray.scalar": _scalar for core in ("core", "_core")},
    "builtins.bytes": lambda: b"",
}
# A program that has allowed NumPy's own `dtype` needs these too, for the arrays that it does not know of.
DTYPE_CLASSES = {type(np.dtype(code)) for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]}
