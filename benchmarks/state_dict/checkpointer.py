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
"""What `Checkpointer.step` costs the training loop: when it does not save, and when it does."""

import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

import models
import torch
from state_dict.harness import launch, make_accelerator

from accelerate import Checkpointer
from accelerate.utils import RNGState


_CALLS = 500


def table(engines: dict[str, str], shapes: Iterable[str], processes: int, repeats: int) -> str:
    """`engines` has the label of each engine. The times are medians, on the slowest process."""
    lines = [
        "### Checkpointer\n",
        "| Engine | Model | A `step` that does not save | A `step` that saves | A sharded get with `out=` |",
        "|---|---|---|---|---|",
    ]
    for shape in shapes:
        for engine, label in engines.items():
            with tempfile.TemporaryDirectory() as folder:
                everyone = launch(_measure, processes, engine, shape, repeats, folder, timeout=1800)
            cells = [f"{1000 * max(seconds):.3g} ms" for seconds in zip(*everyone)]
            lines.append(f"| {' | '.join([label, shape, *cells])} |")
    return "\n".join([*lines, ""])


def _measure(engine: str, shape: str, repeats: int, folder: str) -> list[float]:
    buckets = dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size"], 5_000_000)
    accelerator, model = make_accelerator(engine, deepspeed={"zero_optimization": buckets}), models.build(shape)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    snapshot: Any = None

    def get() -> None:
        nonlocal snapshot
        snapshot = accelerator.get_state_dict(form="sharded", out=snapshot)

    def after_training(call: Callable[[], None]) -> float:
        accelerator.backward(models.loss(shape, model, accelerator.device))
        optimizer.step()
        optimizer.zero_grad()
        # Saves are far apart, so the last write has ended by the next.
        for thread in threading.enumerate():
            if thread.name == "Checkpointer":
                thread.join()
        if accelerator.device.type == "cuda":
            torch.cuda.synchronize()
        accelerator.wait_for_everyone()
        return _seconds(call)

    with Checkpointer(accelerator, folder, every=1, keep=1) as checkpoints:
        # The first turn allocates the snapshots.
        _, *turns = [(after_training(checkpoints.step), after_training(get)) for _ in range(repeats + 1)]
    with Checkpointer(accelerator, f"{folder}/idle", RNGState()) as checkpoints:
        idle = []
        for _ in range(_CALLS):
            # In place of a batch, during which the poll gets its answer.
            time.sleep(0.002)
            idle.append(_seconds(checkpoints.step))
    return [statistics.median(samples) for samples in (idle, *zip(*turns))]


def _seconds(call: Callable[[], None]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
