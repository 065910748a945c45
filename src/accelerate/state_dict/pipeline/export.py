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
Gives `Accelerator.save_model` the weights of a sharded model, a file's worth at a time.

Its files are older than our layout, and keep what each engine's own gather put into them: the weights that the model
computes with and not their masters, that engine's names, and both names of a tied weight except under ZeRO-3.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ...logging import get_logger
from ..engines.export import exported_weights
from ..geometry.shard import Shard
from ..objects.context import Context
from ..transport.call import Call, without_autograd
from ..transport.comm import Comm
from ..transport.gather import gather, merge_keys
from ..transport.heap import trim_heap
from ..transport.runtime import Runtime
from .targets import open_call


if TYPE_CHECKING:
    from ...accelerator import Accelerator

logger = get_logger(__name__)


@without_autograd()
def export_model(accelerator: Accelerator, model: nn.Module, write: Callable[..., None], keep_ties: bool) -> bool:
    """
    Calls `write(metadata, fetch=...)`, where `fetch` turns some of those meta tensors into real ones. Returns `False`
    at once if the weights cannot be described, which leaves them to the engine's own gather.
    """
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
    # Where each process has the whole model, a program may save it on one of them alone.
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
    # Each name that has the tensor of an earlier one, with that one.
    first: dict[Shard, str] = {}
    aliases = {name: first[shard] for name, shard in shards.items() if first.setdefault(shard, name) != name}
    if aliases and not keep_ties:
        logger.warning(f"{list(aliases)} are tied to other weights, which safetensors stores under one name only.")

    def fetch(names: Iterable[str]) -> dict[str, Any]:
        if not accelerator.is_local_main_process:
            return {}
        wanted = {name: shards[name] for name in names}
        wanted.update({name: shards[name] for name, twin in aliases.items() if keep_ties and twin in wanted})
        trim_heap()
        call.summon()
        return gather(wanted, call, False, None)

    # The others wait at the end of the step, and send their pieces whenever the main process asks.
    call.when_summoned = lambda: gather(shards, call, False, None)
    try:
        with call.step():
            metadata = {name: torch.empty(s.shape, dtype=s.dtype, device="meta") for s, name in first.items()}
            write({} if call.comm.rank else metadata, fetch=fetch)
    except RuntimeError as error:
        # Programs catch the writer's own errors, such as that of a full disk.
        if type(error) is RuntimeError and error.__cause__:
            raise error.__cause__ from None
        raise
    call.comm.leave()
    return True


def _describe(model: nn.Module, ctx: Context, is_split: bool) -> tuple[dict[str, Shard], bool]:
    """A shard for each name, and whether any needs other processes."""
    engine = ctx.engine
    with engine.exposed(model):
        # The engine's own gather would do worse for a split model: it leaves out the other stages and experts.
        if not is_split and not all(type(p).__module__.startswith("torch.") for p in model.parameters()):
            raise TypeError("Its parameters are of a class that may store more than their data.")
        is_spread = any(map(engine.tensors.is_distributed, model.parameters()))
    shards = exported_weights(engine, model, ctx.index(model).bare)
    return shards, is_spread or not all(shard.is_whole for shard in shards.values())
