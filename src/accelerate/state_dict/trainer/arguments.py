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
Reads the `TrainingArguments` of a saved run, which are the only record of how it drew its batches.

`training_args.bin` is a pickle of a live object, which names classes of transformers, Accelerate, DeepSpeed and the user's
script. Here every name gives a stub that keeps the object's attributes, so none of their code runs.
"""

from __future__ import annotations

import io
import math
import pickle
import zipfile
from typing import Any, NamedTuple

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


class Batching(NamedTuple):
    """The arguments that decide which samples an optimizer step takes."""

    # The batch size of one process's dataloader.
    batch_size: int
    accumulation: int
    # How many such batches the processes take together.
    replicas: int
    strategy: str
    seed: int

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.accumulation * self.replicas

    @property
    def order(self) -> str:
        """In words, all that the order of an epoch's samples depends on."""
        order = f"the sampling strategy {self.strategy!r}"
        if self.strategy in ("random", "group_by_length"):
            order += f" with the seed {self.seed}"
        if self.strategy == "group_by_length":
            order += f" and {self.batch_size * self.accumulation} samples a step for each process"
        return order


def batching_of(arguments: Any, batch_size: int) -> Batching:
    """`arguments` are `TrainingArguments`, or a stub with their attributes."""
    # The processes that split a model or a sequence between them share one batch.
    parallelism = getattr(arguments, "parallelism_config", None)
    sharing = math.prod(getattr(parallelism, size, None) or 1 for size in ("tp_size", "cp_size", "sp_size"))
    replicas = (
        1 if arguments.accelerator_config.split_batches else arguments.distributed_state.num_processes // sharing
    )
    # Earlier releases have a flag in place of the strategy.
    earlier = "group_by_length" if getattr(arguments, "group_by_length", False) else "random"
    strategy = getattr(arguments, "train_sampling_strategy", earlier)
    seed = arguments.data_seed if strategy == "random" and arguments.data_seed is not None else arguments.seed
    return Batching(batch_size, arguments.gradient_accumulation_steps, replicas, strategy, seed)


def saved_batching(folder: str, found_batch_size: int) -> Batching | None:
    """
    `None` if the folder does not tell, as under FSDP's `SHARDED_STATE_DICT`. `found_batch_size` is the size in the saved
    counters. That is right under `auto_find_batch_size`, and may otherwise be an earlier run's.
    """
    if not (path := locate(folder) / "training_args.bin").exists():
        return None
    with reading(path), zipfile.ZipFile(io.BytesIO(path.read_bytes())) as archive:
        root = archive.namelist()[0].partition("/")[0]
        arguments = _StubUnpickler(io.BytesIO(archive.read(f"{root}/data.pkl"))).load()
    try:
        # One process with several GPUs gives each a part of its batch.
        batch_size = arguments.per_device_train_batch_size * max(getattr(arguments, "_n_gpu", 1), 1)
        return batching_of(arguments, found_batch_size if arguments.auto_find_batch_size else batch_size)
    except AttributeError:
        # The file is from a release of transformers that had other arguments.
        return None
