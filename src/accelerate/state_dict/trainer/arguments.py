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
Reads the `TrainingArguments` of a saved run, which are the only record of its global batch size.

`training_args.bin` is a pickle of a live object, which names classes of transformers, Accelerate, DeepSpeed and the user's
script. Here every name gives a stub that keeps the object's attributes, so none of their code runs.
"""

from __future__ import annotations

import io
import pickle
import zipfile
from typing import Any

from ..files.pickles import Stub
from ..files.single import reading
from ..files.storage import locate


class _AnyStub(Stub):
    """Also stands for a subclass of `dict` or `list`, whose items it drops, and for a method that the pickle calls."""

    def _drop(self, *args: Any) -> None:
        pass

    __setitem__ = __call__ = append = extend = _drop


class _StubUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _AnyStub

    def persistent_load(self, reference: Any) -> Any:
        """The data of a tensor among the arguments is not read."""
        return reference


def read_arguments(folder: str) -> Any:
    """`None` if the folder has no arguments, as under FSDP's `SHARDED_STATE_DICT`."""
    if not (path := locate(folder) / "training_args.bin").exists():
        return None
    with reading(path), zipfile.ZipFile(io.BytesIO(path.read_bytes())) as archive:
        root = archive.namelist()[0].partition("/")[0]
        return _StubUnpickler(io.BytesIO(archive.read(f"{root}/data.pkl"))).load()
