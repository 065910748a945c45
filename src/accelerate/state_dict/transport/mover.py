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
Moves boxes between shards, within a process or between processes, a bounded bucket at a time.

A `Mover` owns a few staging buffers of one bucket each, and that is all the memory that a transfer takes. It packs boxes
into a buffer, posts the buffer, and goes on with the next while the first is under way. So the number of messages follows
the bytes, and not the number of tensors.

Once a transfer has begun, the other processes count on each of its messages. A process that fails to pack or unpack one
still posts it, and raises its error only at the end.
"""

from __future__ import annotations

import io
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import NamedTuple, TypeVar

import torch

from ..errors import ProcessLostError
from ..geometry.boxes import Boxes
from ..geometry.shard import Shard, whole_shard
from .adapter import copy_all
from .comm import BUCKET_BYTES, Comm, Wait
from .plan import FEW_BYTES, Message, Run, Schedule, batched, cut, rounds_for
from .staging import Stage, has_pinned_memory, takes_direct_copy


# A shard, some of its boxes, and the dtype that they travel as.
Part = tuple[Shard, Boxes, torch.dtype]
# Likewise for a copy within a process, with a `(destination, source)` in place of the shard.
Copy = tuple[tuple[Shard, Shard], Boxes, torch.dtype]
# Sends, receives or copies one bucket. It is a generator that yields in place of waiting, so that `_IN_FLIGHT` jobs
# overlap: `Mover.run` advances each by one step whenever it starts another.
Job = Callable[[Stage], Iterator[None]]
Round = TypeVar("Round")

# How many jobs overlap. Each has a staging buffer of its own.
_IN_FLIGHT = 4
# On the host, messages of this much together are posted at once, or the link would stand idle between small ones.
_HOST_BATCH_BYTES = BUCKET_BYTES // 2


class Stream(NamedTuple):
    """What one process sends to another, or to all."""

    sender: int
    # `None` for all but the sender.
    receiver: int | None
    parts: Iterable[Part]

    @property
    def peer(self) -> int:
        """The sender of a broadcast, and otherwise the end that is not the main process."""
        return self.sender or self.receiver or 0


class _Lane(NamedTuple):
    """A stream, cut into the batches that its jobs carry."""

    stream: Stream
    batches: list[list[Message]]

    @property
    def needs_messages(self) -> bool:
        """Whether it is a broadcast, or too large for `Mover._carry_in_collectives`."""
        return self.stream.receiver is None or sum(m.nbytes for batch in self.batches for m in batch) > FEW_BYTES


class _Postponed:
    """Holds back any error of a block. The peers wait for the remaining messages, and can be told only afterwards."""

    _first: Exception | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception) or isinstance(error, ProcessLostError):
            return False
        self._first = self._first or error
        return True

    def raise_first(self) -> None:
        error, self._first = self._first, None
        if error is not None:
            raise error


def into_destinations(pairs: Iterable[tuple[Shard, Shard]]) -> Iterator[Copy]:
    """For each `(destination, source)`: the copy that fills all of the destination's boxes."""
    return (((destination, source), destination.boxes, destination.dtype) for destination, source in pairs)


def run_rounds(rounds: Iterable[Round], move: Callable[[Round], None]) -> None:
    """Call `move` for every round, also after one has failed, since the other processes go through them all."""
    errors = _Postponed()
    for each in rounds:
        with errors:
            move(each)
    errors.raise_first()


class Mover:
    """Holds the buckets of a transfer, so that a process finds out that it lacks the memory before any is sent."""

    def __init__(self, comm: Comm, device: torch.device, sends: bool = True) -> None:
        self.comm = comm
        self.pinned = has_pinned_memory(device)
        if self.pinned and device.index is None:
            device = torch.device(device.type, torch.get_device_module(device).current_device())
        remote = sends and comm.size > 1
        # The buffers lie where the backend sends from. With nothing to send, only a GPU needs them, for its host copies.
        wire = comm.device if remote else device if self.pinned else torch.device("cpu")
        self.stages = [Stage(wire, device, BUCKET_BYTES if remote or self.pinned else 0) for _ in range(_IN_FLIGHT)]
        self._errors = _Postponed()
        # Is called with the bytes of each copy within this process, for a progress bar.
        self.on_copy: Callable[[int], object] = lambda _: None
        # How many more brief runs may pass before the processes have to wait for each other.
        self._brief_runs_left = 1

    def rounds(self, groups: Iterable[tuple[list[int], int]]) -> list[list[Run]]:
        """Which tensors move in stacks, and when. See `plan.in_rounds`."""
        return rounds_for(groups, self.comm.size)

    def broadcast(self, parts: Iterable[Part], sender: int = 0) -> Stream:
        """From the `parts` of `sender` to everyone else's."""
        return Stream(sender, None, parts)

    def send(self, parts: Iterable[Part], peer: int) -> Stream:
        return Stream(self.comm.rank, peer, parts)

    def receive(self, parts: Iterable[Part], peer: int) -> Stream:
        return Stream(peer, self.comm.rank, parts)

    def run(self, streams: Iterable[Stream] = (), copies: Iterable[Copy] = (), brief: bool = False) -> None:
        """
        Carry `streams`, and do the `copies` while messages are under way. If one process has streams, all do, even if
        theirs are empty. If none has, no collective may follow in this `Call.step`.

        The work is done in rounds, between which all processes check in, so that no wait is longer than a round.
        `brief` promises, on every process, that there is about one bucket for each, which saves a collective on the host.
        """
        # 1. Cut the work into buckets. Local copies are cut like messages, so that the two alternate evenly.
        lanes, local = [_Lane(stream, self._batches(stream.parts)) for stream in streams], self._batches(copies)
        of_peers = [lane for lane in lanes if lane.stream.peer and lane.batches]
        schedule = Schedule(
            buckets=max([len(local), *(len(lane.batches) for lane in lanes)]),
            peer_buckets=max((len(lane.batches) for lane in of_peers), default=0),
            last_peer=max((lane.stream.peer for lane in of_peers), default=0),
        )

        # 2. Agree on the schedule, since a process knows only its own streams, and all must check in equally often.
        per_round, on_host = self.comm.buckets_per_round, self.comm.device.type == "cpu"
        if lanes and brief and on_host and self._brief_runs_left:
            self._brief_runs_left -= 1
            per_round = schedule.length + 1
        elif lanes:
            needs_messages = on_host or any(lane.needs_messages for lane in of_peers)
            *most, any_needs_messages, negated = self.comm.maximum([*schedule, needs_messages, -per_round])
            schedule = Schedule(*most)
            per_round = self._brief_runs_left = -negated
            if schedule.peer_buckets and not any_needs_messages:
                self._carry_in_collectives(of_peers)
                lanes, schedule = [lane for lane in lanes if not lane.stream.peer], Schedule(schedule.buckets, 0, 0)

        # 3. Run a job for each bucket, in the schedule's order.
        jobs: list[tuple[int, Job]] = []
        for stream, batches in lanes:
            post = partial(self.comm.post, sender=stream.sender, receiver=stream.receiver)
            carry = self._send if stream.sender == self.comm.rank else self._receive
            jobs += [(schedule.position(i, stream.peer), partial(carry, post, b)) for i, b in enumerate(batches)]
        jobs += [(schedule.position(i, 0), partial(self._copy, batch)) for i, batch in enumerate(local)]
        self._work(self._with_check_ins(sorted(jobs, key=itemgetter(0)), schedule.length, per_round))
        self._errors.raise_first()

    def _batches(self, parts: Iterable[Part | Copy]) -> list[list[Message]]:
        room = _HOST_BATCH_BYTES if self.comm.device.type == "cpu" else 0
        return list(batched(cut(parts, BUCKET_BYTES, self.comm.alone_bytes), room))

    def _with_check_ins(self, jobs: list[tuple[int, Job]], total: int, per_round: int) -> Iterator[Job]:
        """`jobs` come with their positions, of `total`. Every process checks in before each round but the first."""
        waiting = deque(jobs)
        for start in range(0, total, per_round):
            if start:
                self.comm.check_in()
            while waiting and waiting[0][0] < start + per_round:
                yield waiting.popleft()[1]

    def _work(self, jobs: Iterable[Job]) -> None:
        """Run `jobs`. Each takes `_IN_FLIGHT` steps, and so has ended by the time that its buffer is needed again."""
        running: deque[Iterator[None]] = deque(maxlen=_IN_FLIGHT)
        for job, stage in zip(jobs, itertools.cycle(self.stages)):
            running.appendleft(job(stage))
            for steps in running:
                next(steps, None)
        for steps in reversed(running):
            deque(steps, maxlen=0)

    def _carry_in_collectives(self, lanes: list[_Lane]) -> None:
        """
        Carry small streams as blobs, in one gather and one scatter. NCCL keeps large buffers for each pair of processes
        that has had a message, and a few bytes are not worth those.
        """
        comm = self.comm

        def write(file: io.BytesIO, bucket: torch.Tensor) -> Wait:
            file.write(bucket.cpu().numpy().tobytes())
            return lambda: None

        def read(file: io.BytesIO, bucket: torch.Tensor) -> Wait:
            bucket.copy_(torch.frombuffer(bytearray(file.read(len(bucket))), dtype=torch.uint8))
            return lambda: None

        # The main process has a file for each process, and any other has one, for the main process.
        outgoing = [io.BytesIO() for _ in range(1 if comm.rank else comm.size)]
        self._work(
            partial(self._send, partial(write, outgoing[stream.receiver or 0]), batch)
            for stream, batches in lanes
            for batch in batches
            if stream.sender == comm.rank
        )
        blobs = [file.getvalue() for file in outgoing]
        at_main, from_main = comm.gather(blobs[0]), comm.scatter(blobs)
        incoming = [io.BytesIO(blob) for blob in at_main or [from_main]]
        self._work(
            partial(self._receive, partial(read, incoming[stream.sender]), batch)
            for stream, batches in lanes
            for batch in batches
            if stream.sender != comm.rank
        )

    def fill(self, tensors: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
        """Copy each of `sources` into the same item of `tensors`, which are all on one device."""
        if sources and tensors[0].is_cpu and all(source.is_cpu for source in sources):
            copy_all(tensors, sources)
        else:
            self.run(copies=into_destinations(zip(map(whole_shard, tensors), map(whole_shard, sources))))

    def _send(self, post: Callable[[torch.Tensor], Wait], messages: list[Message], stage: Stage) -> Iterator[None]:
        """A `Job`. Its first step packs and posts, and its last waits."""
        waits = []
        for message, flat in zip(messages, stage.flats(messages)):
            with self._errors:
                tensors = [shard.view(box) for shard, box in message.contents]
                if _is_message(tensors, flat):
                    flat = tensors[0].detach().view(-1)
                else:
                    stage.pack(flat, tensors)
            waits.append(post(as_bytes(flat)))
        for _ in range(_IN_FLIGHT - 1):
            yield
        for wait in waits:
            wait()
        with self._errors:
            stage.finish()

    def _receive(self, post: Callable[[torch.Tensor], Wait], messages: list[Message], stage: Stage) -> Iterator[None]:
        """A `Job`. Its first step posts, the last but one waits and starts to unpack, and the last waits for that."""
        posted, written = [], []
        for (_, _, boxes), flat in zip(messages, stage.flats(messages)):
            tensors: Sequence[torch.Tensor] = ()
            with self._errors:
                tensors = [shard.view(box) if shard.write is None else flat.new_empty(box[1]) for shard, box in boxes]
                written += [(shard.write, box, tensor) for (shard, box), tensor in zip(boxes, tensors) if shard.write]
            if _is_message(tensors, flat):
                flat, tensors = tensors[0].detach().view(-1), ()
            posted.append((post(as_bytes(flat)), flat, tensors))
        for _ in range(_IN_FLIGHT - 2):
            yield
        for wait, flat, tensors in posted:
            wait()
            if tensors:
                with self._errors:
                    stage.unpack(flat, tensors)
        yield
        with self._errors:
            stage.finish()
            for write, box, tensor in written:
                write(box, tensor)

    def _copy(self, messages: list[Message], stage: Stage) -> Iterator[None]:
        """A `Job`. Its first step starts the copies, and its last waits for them."""
        dtype = messages[0].dtype
        with self._errors:
            pairs = []
            for (destination, source), box in itertools.chain.from_iterable(m.contents for m in messages):
                if destination.write is None:
                    pairs.append((destination.view(box), source.view(box)))
                else:
                    destination.write(box, source.view(box).to(dtype))
            if self.pinned:
                # Copies between a GPU and pageable memory would each block, so they go through the pinned buffer together.
                staged = [_needs_stage(*pair) for pair in pairs]
                if any(staged):
                    destinations, sources = zip(*itertools.compress(pairs, staged))
                    flat = stage.flat(dtype, sum(source.numel() for source in sources))
                    stage.pack(flat, sources)
                    stage.unpack(flat, destinations)
                    pairs = [pair for pair, done in zip(pairs, staged) if not done]
            stage.copy(pairs)
            self.on_copy(sum(message.nbytes for message in messages))
        for _ in range(_IN_FLIGHT - 1):
            yield
        with self._errors:
            stage.finish()


def _is_message(tensors: Sequence[torch.Tensor], flat: torch.Tensor) -> bool:
    """Whether the one tensor in `tensors` can go over the wire as it is, in place of `flat`."""
    if len(tensors) != 1:
        return False
    tensor = tensors[0]
    lazy = tensor.is_conj() or tensor.is_neg()
    return tensor.device == flat.device and tensor.dtype == flat.dtype and tensor.is_contiguous() and not lazy


def as_bytes(flat: torch.Tensor) -> torch.Tensor:
    """A 1-D tensor as uint8. Each backend lacks some dtypes, and all have this one."""
    # A lone element may have any stride, which `view` refuses.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def _needs_stage(destination: torch.Tensor, source: torch.Tensor) -> bool:
    """Whether this copy is between a GPU and a host tensor that the GPU cannot reach directly."""
    if destination.is_cpu == source.is_cpu:
        return False
    host, other = (destination, source) if destination.is_cpu else (source, destination)
    return not takes_direct_copy(host, other.dtype)
