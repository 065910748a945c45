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
"""The decisions that need no job: when to save, what to keep, and whether the snapshot fits."""

import itertools
import math
import socket
from datetime import timedelta

import pytest
import torch

from accelerate.state_dict.checkpointer.checks import Need, free_memory, require_memory
from accelerate.state_dict.checkpointer.folders import RunFolder, folder_name
from accelerate.state_dict.checkpointer.policy import Policy
from accelerate.state_dict.files.storage import LocalPath
from accelerate.utils import DamagedCheckpointError, read_state_dict, write_state_dict

from .runs import steps_in


def test_saves_stay_on_the_multiples():
    policy = Policy(20, 2, 0)
    assert [step for step in range(24, 43) if policy.steps_are_up(step, saved_step=23)] == [40, 41, 42]
    assert not policy.time_is_up(1e9)


def test_a_period_goes_by_the_clock_alone():
    policy = Policy(timedelta(minutes=1), 2, 0)
    assert (policy.time_is_up(59.9), policy.time_is_up(60), policy.steps_are_up(10**9, 0)) == (False, True, False)


@pytest.mark.parametrize(
    "keep, keep_best, kept",
    [(1, 0, {6}), (2, 1, {2, 5, 6}), (1, 2, {2, 4, 6}), (1, 9, {2, 4, 5, 6}), (None, 0, {1, 2, 3, 4, 5, 6})],
)
def test_the_newest_and_the_best_are_kept(keep, keep_best, kept):
    metrics = {1: math.nan, 2: 0.5, 3: None, 4: 0.5, 5: math.inf, 6: math.nan}
    assert Policy(None, keep, keep_best).steps_to_keep(metrics) == kept


@pytest.mark.parametrize(
    "name, value",
    [("every", 0), ("every", 1.5), ("every", True), ("every", timedelta(0)), ("keep", 0), ("keep_best", -1)],
)
def test_bad_arguments_are_named(name, value):
    with pytest.raises(ValueError, match=f"`{name}` must be"):
        Policy(**{"every": 1, "keep": 1, "keep_best": 0, name: value})


def test_processes_under_one_limit_must_fit_together():
    require_memory([Need(3 << 30, {"a": 4 << 30}), Need(3 << 30, {"b": 4 << 30})], "sharded")
    with pytest.raises(MemoryError, match="takes 6.0 GB of host memory on processes 0, 1, and a has 4.0 GB free"):
        require_memory([Need(3 << 30, {"a": 4 << 30})] * 2, "sharded")


@pytest.mark.parametrize(
    "line, mount, names",
    [
        ("0::/job/task", "", ("memory.max", "memory.current", "")),
        ("4:memory:/job/task", "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")),
    ],
)
def test_the_limit_of_a_cgroup_above_the_process_counts(tmp_path, line, mount, names):
    limit, usage, prefix = names
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"1:cpu:/\n{line}\n")
    for group, most in (("job", "1000"), ("job/task", "max")):
        (folder := tmp_path / "sys/fs/cgroup" / mount / group).mkdir(parents=True)
        (folder / limit).write_text(f"{most}\n")
        (folder / usage).write_text("900\n")
        (folder / "memory.stat").write_text(f"anon 600\n{prefix}active_file 100\n{prefix}inactive_file 200\n")
    free, host = free_memory(tmp_path), socket.gethostname()
    assert free.pop(host) > 0
    assert free == {f"the cgroup /job on {host}": 400}


def fill(folder, metrics):
    run = RunFolder(folder)
    for step, metric in metrics.items():
        run.set_metric(folder_name(step, ()), metric)
        write_state_dict({"step": step, "weight": torch.ones(3)}, run.path(folder_name(step, ())))
    return run


@pytest.mark.parametrize("url", [False, True])
def test_any_metric_comes_back_from_the_folder(tmp_path, url):
    metrics = dict(enumerate([0.1, -3.0, 1e-300, 2.5e22, -math.inf, math.nan, None]))
    run = fill(f"memory://{tmp_path.name}/" if url else tmp_path, metrics)
    assert repr({each.step: each.metric for each in reversed(run.survey().candidates)}) == repr(metrics)
    run.prune(Policy(None, 1, 1), 6)
    assert run.root.names() == ["step_00000004", "step_00000006"]


def test_nothing_but_our_own_saves_is_removed(tmp_path):
    run = fill(tmp_path, dict.fromkeys([1, 2, 3, 5, 6]))
    write_state_dict({"step": 4}, tmp_path / "step_4")
    (tmp_path / "step_00000001/config.json").touch()
    run.mark_damaged("step_00000002", "why")
    # A save that has lost its data must not take the place of one that is whole.
    next((tmp_path / "step_00000005").glob("*.safetensors")).unlink()
    run.prune(Policy(None, 2, 0), 6)
    assert steps_in(tmp_path) == [1, 2, 3, 4, 6]
    assert [path.name for path in (tmp_path / "step_00000001").iterdir()] == ["config.json"]


def test_a_kill_during_a_removal_leaves_no_damage(tmp_path, monkeypatch):
    remove = LocalPath.remove
    for allowed in range(4):
        run, calls = fill(tmp_path / str(allowed), {1: 0.5, 2: None}), itertools.count()

        def remove_or_die(path):
            if next(calls) == allowed:
                raise KeyboardInterrupt
            remove(path)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(LocalPath, "remove", remove_or_die)
            run.prune(Policy(None, 1, 0), 2)
        for candidate in run.survey().candidates:
            assert read_state_dict(run.path(candidate.name))["step"] == candidate.step
        run.prune(Policy(None, 1, 0), 2)
        assert steps_in(tmp_path / str(allowed)) == [2]


def test_read_state_dict_passes_over_a_marked_save(tmp_path):
    run = fill(tmp_path, {1: None, 2: None})
    run.mark_damaged("step_00000002", "why")
    assert read_state_dict(tmp_path)["step"] == 1
    run.mark_damaged("step_00000001", "why")
    with pytest.raises(DamagedCheckpointError, match="all its saves are damaged"):
        read_state_dict(tmp_path)


def test_a_users_file_does_not_make_an_unfinished_save_an_error(tmp_path):
    run = fill(tmp_path, {1: None})
    (tmp_path / "step_00000002").mkdir()
    (tmp_path / "step_00000002/samples.png").touch()
    assert run.survey().newest_step == read_state_dict(tmp_path)["step"] == 1


def test_a_save_that_lacks_only_its_empty_files_is_kept(tmp_path):
    run = fill(tmp_path, {1: None, 2: None})
    for file in (tmp_path / "step_00000001").iterdir():
        if not file.stat().st_size:
            file.unlink()
    run.prune(Policy(None, 2, 0), 2)
    assert steps_in(tmp_path) == [1, 2]


def test_a_newer_checkpoint_of_another_kind_is_not_passed_over(tmp_path):
    run = fill(tmp_path, {1: None})
    (tmp_path / "step_2").mkdir()
    (tmp_path / "step_2/optimizer.bin").touch()
    with pytest.raises(ValueError, match="step_2"):
        run.survey()


def test_a_plain_save_that_is_later_than_the_steps_is_not_passed_over(tmp_path):
    run = fill(tmp_path, {1: None})
    write_state_dict({"step": 2}, tmp_path)
    with pytest.raises(ValueError, match="later than step_00000001"):
        run.survey()
