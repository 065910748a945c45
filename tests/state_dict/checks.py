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
"""Assertions for code that runs in the launched processes."""

import warnings

import pytest
import torch
import torch.distributed as dist

from accelerate.state_dict.transport import rendezvous
from accelerate.utils import gather_object

from .harness import Job, assert_same, make_accelerator


class Box:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def tensors_of(tree):
    return [leaf for leaf in torch.utils._pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def trained(engine, steps=2, seed=0, job_options=None, **options):
    job = Job(make_accelerator(engine, **options), seed=seed, **(job_options or {}))
    job.train(steps)
    return job


def snapshot(job, targets=None):
    """The full state of the job's targets, on every process."""
    return job.accelerator.get_state_dict(job.targets if targets is None else targets, all_processes=True)


def comparable(state):
    """What every engine has. The header holds each one's extras, and the RNGs belong to a process count."""
    optimizer = {key: state["optimizer"][key] for key in ("state", "param_groups")}
    return {"optimizer": optimizer, **{key: state[key] for key in ("model", "scheduler", "progress")}}


def assert_raises_everywhere(kind, pattern, call, *args, **kwargs):
    """Asserts that `call` raises, with the same message on every process, and returns that message."""
    with pytest.raises(kind, match=pattern) as caught:
        call(*args, **kwargs)
    messages = gather_object([str(caught.value)])
    assert len(set(messages)) == 1, messages
    return messages[0]


def assert_refused(job, state, into, pattern, kind=ValueError, **options):
    """Asserts that the load raises the same error everywhere and leaves the whole job as it was."""
    before = snapshot(job)
    message = assert_raises_everywhere(kind, pattern, job.accelerator.load_from_state_dict, state, into, **options)
    assert_same(snapshot(job), before)
    return message


def on_main(accelerator, state):
    return state if accelerator.is_main_process else None


def come_late(rank):
    """Holds process `rank` back until another has warned that it is waiting in the next call. Every process calls this."""
    store = dist.distributed_c10d._get_default_store()
    rendezvous.PATIENCE = 0.2

    def release(record):
        store.set("has warned", "")
        return True

    rendezvous.logger.addFilter(release)
    if dist.get_rank() == rank:
        store.wait(["has warned"])


def warnings_of(call, *args, **kwargs):
    """The result of `call`, and the text of the warnings that it gave."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = call(*args, **kwargs)
    return result, "\n".join(str(warning.message) for warning in caught if warning.category is UserWarning)
