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
`Accelerator.save_model` for a sharded model: gathers and writes one file at a time.

The main process first splits the names into files, and the gathers are planned from that. All processes then go through
the files together, so that an error of the writer ends the call on all of them.

Its files are older than our layout, and keep what each engine's own gather put into them: the weights that the model
computes with and not their masters, that engine's names, and both names of a tied weight except under ZeRO-3.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from torch import nn

from ...logging import get_logger
from ...utils.constants import SAFE_WEIGHTS_NAME, WEIGHTS_NAME
from ..files.hub_layout import HubLayout, hub_layout
from ..geometry.shard import CPU, Shard
from ..objects.context import Context
from ..transport.call import Call, without_autograd
from ..transport.comm import Comm
from ..transport.gather import merge_keys, plan_transfers
from ..transport.heap import trim_heap
from ..transport.runtime import Runtime
from .targets import open_call


if TYPE_CHECKING:
    from ...accelerator import Accelerator

logger = get_logger(__name__)


@without_autograd()
def export_model(
    accelerator: Accelerator, model: nn.Module, folder: str | os.PathLike[str], max_shard_size: int | str, safe: bool
) -> bool:
    """Returns `False` at once if the weights cannot be described, which leaves them to the engine's own gather."""
    # Where each process has the whole model, a program may save it on one of them alone. So the call begins as that of
    # a lone process, and involves the others only if it has to.
    call = Call(Runtime(accelerator.device, Comm(accelerator.device)), "save_model")
    shards: dict[str, Shard] = {}
    is_split = is_spread = refused = False
    try:
        ctx = Context(accelerator, call, [model], False)
        is_split = ctx.engine.is_model_parallel(model)
        shards, is_spread = _describe(model, ctx, is_split)
    except (TypeError, ValueError, RuntimeError) as error:
        logger.info(f"The engine gathers the whole model to save it: {error}")
        refused = True
    if is_split or is_spread:
        call, _ = open_call(accelerator, "save_model", {}, {}, lambda: None)
        # One stage of a pipeline may have weights that cannot be described, and another none.
        refused = bool(is_split and call.comm.maximum([refused])[0])
    if refused:
        if is_split:
            logger.warning(
                "The engine's own gather saves this model, and leaves out other processes' stages and experts."
            )
        call.comm.leave()
        return False
    merge_keys(call, [shards], to_all=False)
    try:
        _write_files(accelerator, call, shards, folder, max_shard_size, safe)
    except RuntimeError as error:
        # A step wraps errors of other types. Programs catch the writer's own, such as the `OSError` of a full disk.
        if type(error) is RuntimeError and error.__cause__:
            raise error.__cause__ from None
        raise
    call.comm.leave()
    return True


def _write_files(
    accelerator: Accelerator,
    call: Call,
    shards: dict[str, Shard],
    folder: str | os.PathLike[str],
    max_shard_size: int | str,
    safe: bool,
) -> None:
    # 1. Split the names into files. Only the main process does, and only it gets their tensors.
    with call.step():
        filename = SAFE_WEIGHTS_NAME if safe else WEIGHTS_NAME
        layout = hub_layout({} if call.comm.rank else shards, filename, max_shard_size)
        if layout.aliases and safe:
            logger.warning(
                f"{list(layout.aliases)} are tied to other weights, which safetensors stores under one name only."
            )
        os.makedirs(folder, exist_ok=True)
        if accelerator.is_main_process and not safe:
            _remove_earlier_pickles(folder, layout)
        # Of processes that each have the whole model, only those that may write it need a copy.
        batches = [
            {name: shards[name] for name in names if accelerator.is_local_main_process}
            for names in layout.files.values()
        ]

    # 2. Gather and write each file.
    transfers, filenames = plan_transfers(shards, batches, call, False, None, CPU), list(layout.files)
    while transfers:
        with call.step():
            transfer = transfers.pop(0)
            trim_heap()
            transfer.allocate()
        with call.step():
            tensors = transfer.run()
        with call.step():
            if filenames:
                accelerator.save(tensors, os.path.join(folder, filenames.pop(0)), safe_serialization=safe)
            del tensors

    # 3. Write the index.
    with call.step():
        if layout.index_file:
            filename, contents = layout.index_file
            Path(folder, filename).write_bytes(contents)


def _remove_earlier_pickles(folder: str | os.PathLike[str], layout: HubLayout) -> None:
    """As `save_model` does for any other model, remove the numbered pickles that this save will not overwrite."""
    for path in Path(folder).glob("pytorch_model*-?????-of-?????.bin"):
        if path.name not in layout.files and path.is_file():
            path.unlink()


def _describe(model: nn.Module, ctx: Context, is_split: bool) -> tuple[dict[str, Shard], bool]:
    """A shard for each name, and whether any needs other processes."""
    engine = ctx.engine
    with engine.exposed(model):
        # The engine's own gather would do worse for a split model: it leaves out the other stages and experts.
        if not is_split and not all(type(p).__module__.startswith("torch.") for p in model.parameters()):
            raise TypeError("Its parameters are of a class that may store more than their data.")
        is_spread = any(map(engine.tensors.is_distributed, model.parameters()))
    shards = engine.exported_weights(model, ctx.index(model).bare)
    return shards, is_spread or not all(shard.is_whole for shard in shards.values())
