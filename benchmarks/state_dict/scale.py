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
"""The planner alone, for a 70B Llama with AdamW on simulated processes. No tensor is made."""

import math
import pickle
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch

from accelerate.state_dict.geometry.boxes import Boxes, Shape, flat_range
from accelerate.state_dict.geometry.mesh import place
from accelerate.state_dict.transport.comm import BUCKET_BYTES
from accelerate.state_dict.transport.plan import cut, nbytes, orders_for, plan_gather
from accelerate.state_dict.transport.stacks import rounds_for, stacked


class Plan(NamedTuple):
    main_seconds: float
    main_bytes: int
    messages: int
    # The most that any other process spends and holds.
    sender_seconds: float
    sender_bytes: int


def llama_70b() -> list[Shape]:
    width, hidden, keys, vocabulary = 8192, 28672, 1024, 128256
    attention = [(width, width), (keys, width), (keys, width), (width, width)]
    layer = [*attention, (hidden, width), (hidden, width), (width, hidden), (width,), (width,)]
    return [(vocabulary, width), *layer * 80, (width,), (vocabulary, width)]


def _held(engine: str, shape: Shape, rank: int, size: int) -> Boxes:
    if engine == "fsdp2":
        return place(shape, ((0, 1, size, rank),))[1]
    total = math.prod(shape)
    each = -(-total // size)
    return flat_range(shape, min(rank * each, total), min((rank + 1) * each, total))


def _messages(groups: list[list[int]], order: Sequence[Boxes], shapes: Sequence[Shape], size: int) -> int:
    """As on GPUs, where only a full bucket's worth travels alone."""
    messages = 0
    for runs in rounds_for(((group, nbytes(shapes[group[0]], torch.float32)) for group in groups), size):
        parts = ((None, stacked(order[group], len(run)), torch.float32) for group, run in runs)
        messages += sum(1 for _ in cut(parts, BUCKET_BYTES, BUCKET_BYTES))
    return messages


def plan(engine: str, size: int) -> Plan:
    """A full get: the main process asks, each process offers its boxes, the main process chooses, and both ends cut their messages."""
    shapes = llama_70b() * 3
    dtypes = [torch.float32] * len(shapes)
    offers, sender_seconds = [], []
    for rank in range(size):
        start = time.process_time()
        offers.append(pickle.dumps([_held(engine, shape, rank, size) for shape in shapes]))
        sender_seconds.append(time.process_time() - start)

    start = time.process_time()
    paths = [
        ("optimizer", "state", f"model.layers.{i // 27}.self_attn.{i}.weight", "exp_avg") for i in range(len(shapes))
    ]
    questions = pickle.dumps((paths, shapes, dtypes))
    groups, choices = plan_gather(shapes, dtypes, offers)
    blobs = orders_for(groups, choices, size)
    messages = sum(_messages(groups, order, shapes, size) for order in list(zip(*choices))[1:])
    main_seconds = time.process_time() - start

    start = time.process_time()
    pickle.loads(questions)
    listed, order = pickle.loads(blobs[1])
    _messages(pickle.loads(listed), order, shapes, size)
    sender = sender_seconds[1] + time.process_time() - start
    sizes = [len(offer) + len(blob) for offer, blob in zip(offers, blobs)]
    return Plan(main_seconds, len(questions) + sum(sizes), messages, sender, len(questions) + max(sizes[1:]))
