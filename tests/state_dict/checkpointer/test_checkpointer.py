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
"""`Checkpointer` in real jobs: counting, keeping, resuming, and what goes wrong on the storage."""

import errno
import itertools
import math
import os
import re
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from accelerate import Checkpointer
from accelerate.state_dict.checkpointer import checks
from accelerate.state_dict.files.storage import LocalPath
from accelerate.test_utils.testing import slow
from accelerate.utils import DamagedCheckpointError, read_state_dict, write_state_dict

from ..checks import come_late
from ..harness import change_files, launch, make_accelerator, on_emulated_device, processes_for
from ..harness.job import global_batch
from .runs import Run, files_in, flip_a_byte, log_lines, own_folder, steps_in


def each_engine(*engines):
    return pytest.mark.parametrize("engine", engines)


def fail_and_resume(engine, folder, is_shared):
    path, options = folder if is_shared else own_folder(folder), {"batches": 6, "accumulation": 2}
    whole = Run(engine, **options)
    list(whole.batches(4))

    run = Run(engine, **options)
    with log_lines() as lines:
        with pytest.raises(ZeroDivisionError), Checkpointer(run.accelerator, path, every=2, keep=None) as checkpoints:
            assert checkpoints.resume() is None
            for batch in run.batches(4):
                checkpoints.step()
                assert checkpoints.global_step == batch // 2
                if batch == 19:
                    raise ZeroDivisionError
        run.accelerator.wait_for_everyone()
        # Step 6 ends the second epoch, so its save has waited for step 7. Nothing was saved after the exception.
        assert steps_in(path) == ([2, 4, 7, 8] if is_shared or run.accelerator.is_main_process else [])

        run = Run(engine, seed=1, **options)
        with Checkpointer(run.accelerator, path, every=2) as checkpoints:
            assert not checkpoints.resume().skipped_keys and checkpoints.global_step == 8
            run.train(checkpoints, 4)
    assert run.losses == whole.losses[16:]
    return [line for line in lines if line.startswith("INFO")]


def check_fail_and_resume(engine, folder, is_shared):
    count = processes_for(engine)
    lines, *others = launch(fail_and_resume, count, engine, folder, is_shared)
    path = folder if is_shared else folder / "machine_0"
    assert sorted(os.listdir(path)) == ["step_00000010", "step_00000012"]
    assert len(list(path.glob("step_00000012/*.safetensors"))) == (count if is_shared else 1)
    told = [re.match(r"INFO (\w+) step (\d+) \w+ \S+: [\d.]+ KB in [\d.]+ seconds", line).groups() for line in lines]
    assert told[:3] + told[-3:] == [
        *(("Saved", step) for step in "247"),
        ("Resumed", "8"),
        ("Saved", "10"),
        ("Saved", "12"),
    ]
    assert not any(others)


def test_a_failed_run_resumes_exactly(tmp_path):
    check_fail_and_resume("zero2", tmp_path, is_shared=True)


@slow
@pytest.mark.parametrize(
    "engine, is_shared", [("single", True), ("ddp", False), ("fsdp1", True), ("fsdp2", False), ("zero3", False)]
)
def test_a_failed_run_resumes_exactly_on_each_engine(tmp_path, engine, is_shared):
    check_fail_and_resume(engine, tmp_path, is_shared)


def count_with_overflow(engine, folder):
    run, counts = Run(engine, mixed_precision="fp16"), []
    with Checkpointer(run.accelerator, folder, every=2, keep=None) as checkpoints:
        for index in range(5):
            run.train_on(global_batch(index)[:2].to(run.accelerator.device), math.inf if index == 1 else 1.0)
            checkpoints.step()
            counts.append(checkpoints.global_step)
    return counts


@slow
@each_engine("ddp", "zero2")
def test_a_skipped_step_is_not_counted(tmp_path, engine):
    assert launch(count_with_overflow, 2, engine, tmp_path) == [[1, 1, 2, 3, 4]] * 2
    assert steps_in(tmp_path) == [2, 4]


def count_in_other_loops(folder):
    def counts(name, prepares, stepping):
        """`stepping(i)` says which of two optimizers step after batch `i`."""
        accelerator = make_accelerator("single")
        models = [accelerator.prepare(torch.nn.Linear(2, 1)) for _ in range(2)]
        optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in models]
        optimizers = accelerator.prepare(*optimizers) if prepares else optimizers
        with Checkpointer(accelerator, folder / name, every=2, keep=None) as checkpoints:
            for index in range(7):
                accelerator.backward(sum(model(torch.ones(2, device=accelerator.device)).sum() for model in models))
                for which in stepping(index):
                    optimizers[which].step()
                    optimizers[which].zero_grad()
                checkpoints.step()
        return steps_in(folder / name)

    assert counts("together", True, lambda i: [0, 1]) == [2, 4, 6, 7]
    assert counts("in turns", True, lambda i: [i % 2]) == [2, 4, 6, 7]
    assert counts("accumulating by hand", True, lambda i: [0, 1] * (i % 3 == 2)) == [2]
    assert counts("three for each batch", True, lambda i: [0, 0, 0]) == [3, 6, 9, 12, 15, 18, 21]
    assert counts("not prepared", False, lambda i: [0, 1]) == [2, 4, 6, 7]

    # Every update is on an epoch's last batch, and a save waits only for the next.
    run = Run("single", batches=1)
    with Checkpointer(run.accelerator, folder / "short", every=3, keep=None) as checkpoints:
        run.train(checkpoints, 8)
    assert steps_in(folder / "short") == [4, 7, 8]


def test_steps_are_counted_in_any_loop(tmp_path):
    launch(count_in_other_loops, 1, tmp_path)


def count_differently(folder):
    accelerator = make_accelerator("ddp")
    model = accelerator.prepare(torch.nn.Linear(2, 1))
    optimizer = accelerator.prepare(torch.optim.SGD(model.parameters(), lr=0.0))
    with Checkpointer(accelerator, folder, every=3, keep=None) as checkpoints:
        for index in range(8):
            accelerator.backward(model(torch.ones(2, device=accelerator.device)).sum())
            if not (accelerator.process_index and index in (0, 2, 7)):
                optimizer.step()
            optimizer.zero_grad()
            checkpoints.step()
    return checkpoints.global_step


@slow
def test_processes_that_count_differently_save_together(tmp_path):
    assert launch(count_differently, 2, tmp_path) == [8, 8]
    assert steps_in(tmp_path) == [5, 6, 8] and len(list(tmp_path.glob("*/state-was-saved"))) == 3


def lose_the_shared_folder(folder):
    run = Run("ddp")
    link = own_folder(folder)
    link.symlink_to(folder / "shared")
    with pytest.raises(OSError, match="has no complete save"), Checkpointer(run.accelerator, link) as checkpoints:
        run.train(checkpoints, 1)
        if run.accelerator.process_index:
            link.unlink()


@slow
def test_a_save_that_is_not_complete_is_an_error(tmp_path):
    (tmp_path / "shared").mkdir()
    launch(lose_the_shared_folder, 2, tmp_path)


def lose_the_first_save(folder):
    run = Run("single")
    with Checkpointer(run.accelerator, folder) as checkpoints:
        assert checkpoints.resume() is None
        run.accelerator.load_from_state_dict(run.accelerator.get_state_dict())
        checkpoints.save()
    # What a kill during that write leaves.
    for file in list(folder.glob("*/*")):
        file.write_bytes(b"") if file.suffix == ".safetensors" else file.unlink()
    assert Checkpointer(run.accelerator, folder).resume() is None


@slow
def test_a_run_that_began_with_a_load_may_lose_its_first_save(tmp_path):
    launch(lose_the_first_save, 1, tmp_path)


def keep_the_best(folder):
    metrics = {1: 0.7, 2: math.nan, 4: torch.tensor(0.2, requires_grad=True), 6: 0.9, 7: 0.1, 9: 0.6, 10: 0.8}
    for epochs, kept in ((2, [1, 4, 8]), (3, [4, 10, 12])):
        run = Run("single")
        with Checkpointer(run.accelerator, folder, every=2, keep=1, keep_best=2) as checkpoints:
            checkpoints.resume()
            for batch in run.batches(epochs):
                # Step 4 ends an epoch, and is saved for its metric's sake. Steps 7 and 9 are not saved.
                checkpoints.step(metrics.get(batch))
                if batch == 1:
                    checkpoints.save()
                if batch == 10:
                    checkpoints.save(0.3)
                    checkpoints.save()
            with pytest.raises(TypeError, match="one number"):
                checkpoints.save(torch.ones(2))
        assert steps_in(folder) == kept
    assert [path.name for path in folder.glob("step_00000010/metric*")] == ["metric=0.3.txt"]


def test_the_best_survives_a_restart(tmp_path):
    launch(keep_the_best, 1, tmp_path)


def save_by_the_clock(folder):
    run, now = Run("ddp", batches=20), [0.0]
    with mock.patch("accelerate.state_dict.checkpointer.time", monotonic=lambda: now[0]):
        with Checkpointer(run.accelerator, folder, every=timedelta(seconds=5), keep=None) as checkpoints:
            for _ in run.batches(1):
                now[0] += 1 if run.accelerator.is_main_process else 100
                checkpoints.step()


@slow
def test_the_main_process_keeps_the_time(tmp_path):
    launch(save_by_the_clock, 2, tmp_path)
    # Its word takes two more calls of `step` to get round.
    assert steps_in(tmp_path) == [7, 14, 20]


class Ballast:
    """Makes a file so large that damage in its middle shows only during the load."""

    def state_dict(self):
        return {"zeros": torch.zeros(1 << 20)}

    def load_state_dict(self, state):
        assert not state["zeros"].any()


def pass_over_damage(engine, folder, is_shared):
    path = folder if is_shared else own_folder(folder)

    def job(epochs):
        run = Run(engine, batches=5)
        run.accelerator.register_for_checkpointing(Ballast())
        with Checkpointer(run.accelerator, path, every=3) as checkpoints:
            checkpoints.resume()
            run.train(checkpoints, epochs)
        return run

    first = job(2)
    change_files(flip_a_byte, path / "step_00000010")
    damaged = files_in(path / "step_00000010")
    with log_lines() as lines:
        assert job(2).losses == first.losses[9:]
    if dist.get_rank() == 0:
        assert any(re.match("ERROR .*step_00000010 is damaged", line) for line in lines)
        assert sorted(os.listdir(path)) == ["step_000000010", "step_00000009", "step_00000010"]
        assert read_state_dict(path)["schedulers"] == read_state_dict(path / "step_000000010")["schedulers"]
    assert len(job(3).losses) == 5
    if dist.get_rank() == 0:
        assert steps_in(path) == [10, 12, 15]
        after = files_in(path / "step_00000010")
        assert b"state-" in after.pop(path / "step_00000010/damaged.txt") and after == damaged

    change_files(flip_a_byte, path / "step_00000015")
    change_files(lambda: next(path.glob("step_00000012/*.safetensors")).unlink())
    for _ in range(2):
        with pytest.raises(DamagedCheckpointError, match="all its saves are damaged"):
            job(4)


@slow
@pytest.mark.parametrize("is_shared", [True, False])
def test_a_damaged_save_is_marked_and_passed_over(tmp_path, is_shared):
    launch(pass_over_damage, 2, "fsdp2", tmp_path, is_shared)


def take_up_a_plain_save(engine, folder):
    run = Run(engine)
    list(run.batches(1))
    write_state_dict(run.accelerator.get_state_dict(), folder)
    run.accelerator.wait_for_everyone()
    plain = files_in(folder)
    list(run.batches(3))
    losses = []
    for epochs in (2, 3):
        resumed = Run(engine, seed=epochs)
        with Checkpointer(resumed.accelerator, folder, keep=1) as checkpoints:
            assert checkpoints.resume() and checkpoints.global_step == 4 * (epochs - 1)
            resumed.train(checkpoints, epochs)
        losses += resumed.losses
    assert losses == run.losses[4:]
    assert steps_in(folder) == [12] and plain.items() <= files_in(folder).items()


@slow
@each_engine("ddp", "zero2")
def test_a_plain_save_is_taken_up(tmp_path, engine):
    launch(take_up_a_plain_save, 2, engine, tmp_path)


def refusals(folder):
    run = Run("ddp")
    accelerator, rank, targets = run.accelerator, run.accelerator.process_index, {"model": run.model}
    with Checkpointer(accelerator, folder / "run", targets) as checkpoints:
        checkpoints.save()
    with pytest.raises(RuntimeError, match="is closed"):
        checkpoints.step()
    before = files_in(folder / "run")
    for method in ("step", "save"):
        with pytest.raises(FileExistsError, match="Call `resume` before training"):
            getattr(Checkpointer(accelerator, folder / "run", targets), method)()

    # Neither a state that does not fit nor a failure of the storage is damage, and neither permits a save.
    checkpoints = Checkpointer(accelerator, folder / "run", {"model": torch.nn.Linear(2, 2)})
    with pytest.raises(ValueError, match="weight"):
        checkpoints.resume()
    with pytest.raises(FileExistsError):
        checkpoints.save()
    failing = mock.Mock(side_effect=OSError(errno.EIO, "I/O error"))
    with mock.patch.object(LocalPath, "open", failing if rank else LocalPath.open):
        with pytest.raises(OSError, match="On process 1: .*I/O error"):
            Checkpointer(accelerator, folder / "run", targets).resume()
    assert files_in(folder / "run") == before

    with pytest.raises(RuntimeError, match="seen only by process 1"):
        Checkpointer(accelerator, folder / ("run" if rank else "empty"), targets).resume()
    with pytest.raises(ValueError, match="(?s)the same calls.*every=1.*every=2"):
        Checkpointer(accelerator, folder / "other", every=1 + rank).resume()
    accelerator.save_state(folder / "foreign")
    accelerator.wait_for_everyone()
    with pytest.raises(ValueError, match="not from `write_state_dict`"):
        Checkpointer(accelerator, folder / "foreign").resume()

    with mock.patch.object(checks, "free_memory", return_value={"the host": 6000}):
        Checkpointer(accelerator, folder / "other", targets).resume()
        with pytest.raises(MemoryError, match=r"takes [\d.]+ KB .* processes 0, 1, and the host has 5.86 KB free"):
            checkpoints = Checkpointer(
                accelerator, folder / "early", targets | {"optimizer": run.optimizer, "lr": run.scheduler}
            )
            checkpoints.resume()
            checkpoints.save()
            # Only the optimizer's first step makes the state too large.
            next(run.batches(1))
            checkpoints.step()
    assert len(run.losses) == 1

    with pytest.raises(TypeError, match="seen: A `Checkpointer` would save this plain value"):
        Checkpointer(accelerator, folder / "other", targets | {"seen": 0}).resume()
    with pytest.raises(ValueError, match="optimizer: This optimizer has a scheduler that would not be saved"):
        Checkpointer(accelerator, folder / "other", {"optimizer": run.optimizer}).resume()
    other = accelerator.prepare(torch.optim.SGD(run.model.parameters(), lr=0.1))
    scheduler = torch.optim.lr_scheduler.StepLR(other, 1)
    with pytest.raises(ValueError, match="optimizers/1: This optimizer has a scheduler"):
        Checkpointer(accelerator, folder / "other").resume()
    accelerator.register_for_checkpointing(scheduler)
    checkpoints = Checkpointer(accelerator, folder / "other")
    assert checkpoints.resume() is None
    accelerator.free_memory()
    with pytest.raises(RuntimeError, match="before `accelerator.free_memory"):
        checkpoints.save()
    accelerator.end_training()
    with pytest.raises(RuntimeError, match="before `accelerator.end_training"):
        checkpoints.close()


def test_refusals_come_early_and_on_every_process(tmp_path):
    launch(refusals, 2, tmp_path)


def bound_state(folder):
    run = Run("zero2")
    # Like the scales of an 8-bit optimizer, this slot of a flat partition belongs to no parameter.
    run.optimizer.optimizer.optimizer.register_step_post_hook(
        lambda optimizer, *_: next(iter(optimizer.state.values())).update(blocks=torch.zeros(3))
    )
    with pytest.raises(NotImplementedError, match="do not share the `Checkpointer`'s folder"):
        with Checkpointer(run.accelerator, own_folder(folder), every=100) as checkpoints:
            checkpoints.resume()
            run.train(checkpoints, 1)
    assert len(run.losses) <= 1
    with Checkpointer(run.accelerator, folder / "shared") as checkpoints:
        checkpoints.save()


@slow
def test_state_with_no_full_form_needs_a_shared_folder(tmp_path):
    launch(bound_state, 2, tmp_path)
    assert steps_in(tmp_path / "shared") == [0]


def fail_a_write(folder):
    run, write, is_full = Run("ddp", batches=20), LocalPath.write, False

    def write_unless_full(path, chunks, size):
        if is_full and run.accelerator.process_index == 1:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, chunks, size)

    def train(count):
        for _ in itertools.islice(batches, count):
            checkpoints.step()

    batches = run.batches(1)
    with mock.patch.object(LocalPath, "write", write_unless_full):
        checkpoints = Checkpointer(run.accelerator, folder, every=3, keep=1)
        train(3)
        while not (folder / "step_00000003/state-was-saved").exists():
            time.sleep(0.01)
        is_full = True
        train(5)
        with pytest.raises(OSError, match="On process 1: .*No space left"):
            train(1)
        assert "state-was-saved" in os.listdir(folder / "step_00000003")
        # The disk has room again, so the work is saved before the last failure is raised.
        is_full = False
        with pytest.raises(OSError, match="On process 1: .*No space left"):
            checkpoints.close()

    run = Run("ddp", batches=20)
    with Checkpointer(run.accelerator, folder, keep=1) as checkpoints:
        assert checkpoints.resume() and checkpoints.global_step == 9
        run.train(checkpoints, 1)


@slow
def test_a_failed_write_is_raised_on_all_and_removes_nothing(tmp_path):
    launch(fail_a_write, 2, tmp_path)
    assert steps_in(tmp_path) == [20]


def outlast_the_timeout(folder):
    run, write, open_file = Run("ddp"), LocalPath.write, LocalPath.open
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=3))

    def slowly(action):
        delays = [4]

        def act(path, *args):
            time.sleep(delays.pop() if delays and path.name.endswith(".safetensors") else 0)
            return action(path, *args)

        return act

    with mock.patch.object(LocalPath, "write", slowly(write)):
        with Checkpointer(run.accelerator, own_folder(folder), every=1) as checkpoints:
            run.train(checkpoints, 1)
    with mock.patch.object(LocalPath, "open", slowly(open_file)):
        with Checkpointer(run.accelerator, own_folder(folder)) as checkpoints:
            assert checkpoints.resume() and checkpoints.global_step == 4


@slow
def test_a_write_or_a_read_may_outlast_the_timeout(tmp_path):
    launch(outlast_the_timeout, 2, tmp_path)


def load_alone(folder):
    run = Run("ddp")
    come_late(1)
    with log_lines() as lines:
        run.accelerator.load_from_state_dict({"step": 1}, {"step": 0})
    return lines


@slow
def test_a_process_that_waits_in_a_load_names_the_shared_disk(tmp_path):
    assert "no shared disk" in launch(load_alone, 2, tmp_path)[0][0]


def step_on_the_device(folder):
    from ..harness.emulated import stream

    run = Run("ddp", batches=8)
    with Checkpointer(run.accelerator, folder, every=timedelta(hours=1)) as checkpoints:
        checkpoints.resume()
        metric = torch.ones((), device=run.accelerator.device)
        batches = run.batches(1)
        # The first step checks the state.
        next(batches)
        checkpoints.step(metric)
        for _ in batches:
            stream.is_lazy, done = True, []
            stream.enqueue(lambda: done.append(True))
            with mock.patch.object(type(dist.group.WORLD), "_run", side_effect=AssertionError("A device collective")):
                checkpoints.step(metric)
            assert not done
            stream.is_lazy = False
            stream.synchronize()


@slow
@on_emulated_device
def test_a_step_that_does_not_save_waits_for_no_device(tmp_path):
    launch(step_on_the_device, 2, tmp_path)
    assert [path.name for path in tmp_path.glob("step_00000008/metric*")] == ["metric=1.0.txt"]
