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
"""What every quantized job passes: each form, through files, flattened and as a stream."""

from accelerate.utils import flatten_state_dict, read_state_dict, unflatten_state_dict, write_state_dict

from ..checks import on_main
from ..harness import assert_same
from ..resuming import from_bytes, to_bytes
from .jobs import opened


def through_folder(job, state, folder):
    write_state_dict(state, folder)
    job.accelerator.wait_for_everyone()
    return read_state_dict(folder)


def check_resume(make_job, folder, full=True):
    """Each form goes on bit for bit in a job that started from other weights, and as a rollback. Returns the first job."""
    job = make_job(seed=0)
    job.train(range(2))
    sharded = job.get(form="sharded")
    states = {"own dict": from_bytes(to_bytes(sharded)), "folder": through_folder(job, sharded, folder / "sharded")}
    states["folder on the main process"] = on_main(job.accelerator, states["folder"])
    if full:
        whole = job.get(all_processes=True)
        states["full"] = job.get()
        states["full folder"] = through_folder(job, states["full"], folder / "full")
        states["full on every process"] = whole
        for other in (
            read_state_dict(folder / "sharded", form="full"),
            unflatten_state_dict(*flatten_state_dict(whole)),
        ):
            assert_same(opened(other), opened(whole))
        assert_same(opened(job.get(all_processes=True, out=states["full folder"])), opened(whole))
        with job.accelerator.iter_state_dict(job.model, all_processes=True) as stream:
            items, metadata = dict(stream), stream.metadata
        assert_same(opened(items), opened(whole["model"]))
        assert [(n, t.shape, t.dtype) for n, t in metadata.items()] == [
            (n, t.shape, t.dtype) for n, t in items.items()
        ]
    expected = job.train(range(2, 5))
    assert len(set(expected)) == 3
    for name in ["own dict", "full"] if full else ["own dict"]:
        job.load(states[name])
        assert_same(job.train(range(2, 5)), expected, path=f"rollback from {name}")
    for name, state in states.items():
        other = make_job(seed=1)
        other.load(state)
        assert_same(other.train(range(2, 5)), expected, path=name)
    return other
