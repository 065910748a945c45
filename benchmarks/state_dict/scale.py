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
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch

from accelerate.state_dict.geometry.boxes import Boxes, Shape
from accelerate.state_dict.geometry.mesh import Split, place
from accelerate.state_dict.geometry.ranges import flat_range
from accelerate.state_dict.transport.comm import BUCKET_BYTES, buckets_per_round
from accelerate.state_dict.transport.plan import FEW_BYTES, Schedule, cut, nbytes, rounds_for
from accelerate.state_dict.transport.senders import orders_for, plan_gather
from accelerate.state_dict.transport.stacks import stacked


NCCL_TIMEOUT = 600


class Plan(NamedTuple):
    main_seconds: float
    main_bytes: int
    messages: int
    # The most that the main process receives and copies while another process waits for it.
    round_bytes: int
    # The most processes that one has messages with.
    pairs: int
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
        return place(shape, (Split(0, 1, size, rank),))[1]
    total = math.prod(shape)
    each = -(-total // size)
    return flat_range(shape, min(rank * each, total), min((rank + 1) * each, total))


def _buckets(groups: list[list[int]], order: Sequence[Boxes], shapes: Sequence[Shape], size: int) -> list[list[int]]:
    """The bytes of one process's buckets, for each run of the mover. As on GPUs, only a full one travels alone."""
    buckets = []
    for runs in rounds_for(((group, nbytes(shapes[group[0]], torch.float32)) for group in groups), size):
        parts = ((None, stacked(order[group], len(run)), torch.float32) for group, run in runs)
        buckets.append([count * dtype.itemsize for dtype, count, _ in cut(parts, BUCKET_BYTES, BUCKET_BYTES)])
    return buckets


def _traffic(by_process: Sequence[Sequence[list[int]]]) -> tuple[int, int, int]:
    """From each process's `_buckets`: the number of messages, the bytes of the longest round, and the most pairs."""
    messages, rounds, peers = 0, Counter[tuple[int, int]](), set()
    per_round = buckets_per_round(NCCL_TIMEOUT)
    for run, lanes in enumerate(zip(*by_process)):
        senders = [rank for rank, lane in enumerate(lanes) if rank and lane]
        schedule = Schedule(max(map(len, lanes)), max(map(len, lanes[1:]), default=0), max(senders, default=0))
        if any(sum(lanes[rank]) > FEW_BYTES for rank in senders):
            peers.update(senders)
            messages += sum(len(lanes[rank]) for rank in senders)
        else:
            # They go in collectives, all at once.
            schedule = Schedule(schedule.buckets, 0, 0)
        for rank, lane in enumerate(lanes):
            for i, each in enumerate(lane):
                rounds[run, schedule.position(i, rank if schedule.last_peer else 0) // per_round] += each
    return messages, max(rounds.values()), len(peers)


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
    traffic = _traffic([_buckets(groups, order, shapes, size) for order in zip(*choices)])
    main_seconds = time.process_time() - start

    start = time.process_time()
    pickle.loads(questions)
    listed, order = pickle.loads(blobs[1])
    _buckets(pickle.loads(listed), order, shapes, size)
    sender = sender_seconds[1] + time.process_time() - start
    sizes = [len(offer) + len(blob) for offer, blob in zip(offers, blobs)]
    return Plan(main_seconds, len(questions) + sum(sizes), *traffic, sender, len(questions) + max(sizes[1:]))
