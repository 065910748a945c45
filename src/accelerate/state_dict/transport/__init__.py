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
Keeps the processes in step, and moves shards between them in bounded buckets.

A hang is the worst failure here, and it comes from processes that run different collectives. So there are few of them, and
all are methods of `Comm`, in `comm.py`:

    arrive      Starts a call. It waits in the job's key-value store, which can tell which process is absent.
    maximum     An all-reduce of a few ints. `barrier`, which ends each `Call.step`, is made of it, as is `check_in`.
    gather, all_gather, broadcast, scatter
                For small blobs of bytes, such as plans and error messages. Each is made of summing all-reduces.
    post        Starts one bucket of tensor data on its way, between the main process and another, or from one to all.
    sum         An all-reduce of one bucket, with which `sums.py` averages gradients in the middle of an accumulation.
    leave       Ends a call. On gloo it may run a barrier.

Beyond these, the package communicates only in `Engine.after_model_load`, where DeepSpeed refreshes its weights.

Tensors move in one of two ways, and each makes a plan before any data moves:

    gather.py   A full get. The main process asks for tensors (broadcast), each process offers the boxes that it holds
                (gather), and the main process says who sends which (scatter, or broadcast if all get the result).
    deliver.py  A load from the main process. Each process asks for the boxes that it needs (gather), and the main
                process announces their order (broadcast).

Both then hand their boxes to a `Mover`, which agrees on a schedule (maximum) and posts the buckets.

    call.py                           steps, after each of which a failure on one process is raised on all
    comm.py, group.py, rendezvous.py  the collectives, and how they run on a torch process group
    runtime.py, xla/                  what differs between devices
    senders.py, plan.py               who sends which box, and in which message; pure functions
    mover.py, staging.py, stacks.py   the copies into buckets and out of them
    result.py, heap.py                the memory of a get's result, and of the host
"""
