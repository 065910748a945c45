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
"""Signals, sent as launchers send them: to a process together with its dataloader's workers."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import threading
from unittest import mock

import pytest
from torch.utils.data import DataLoader

from accelerate import Checkpointer, DataLoaderConfiguration
from accelerate.state_dict.files.storage import LocalPath
from accelerate.test_utils.testing import slow

from ..harness import ROUNDING, assert_same, launch, processes_for
from .runs import Run, Tokens, steps_in, wait_until_ended


def signal_the_group(number=signal.SIGTERM):
    """The harness gives each launched process a group of its own."""
    assert os.getpgrp() == os.getpid()
    os.killpg(0, number)


def stop_and_resume(engine, folder, number, accumulation=4, stateful=False, looks_first=False, **loader):
    def new_run(seed):
        config = DataLoaderConfiguration(use_stateful_dataloader=stateful)
        run = Run(engine, 12, accumulation, seed, {"num_workers": 2, **loader}, dataloader_config=config)
        if looks_first:
            list(run.dataloader)
        return run

    whole = new_run(0)
    epochs = whole.dataloader.iteration + 1
    list(whole.batches(epochs))
    expected, whole = whole.losses, None

    def earlier_handler(*_):
        raise AssertionError("The earlier handler has run.")

    run = new_run(0)
    signal.signal(number, earlier_handler)
    with pytest.raises(SystemExit) as stop, Checkpointer(run.accelerator, folder) as checkpoints:
        checkpoints.resume()
        for _ in run.batches(epochs):
            if len(run.losses) in (5, 6) and run.accelerator.is_last_process:
                signal_the_group(number)
            checkpoints.step()
    assert stop.value.code == 128 + number and signal.getsignal(number) is earlier_handler
    assert len(run.losses) == 7

    resumed = new_run(1)
    with Checkpointer(resumed.accelerator, folder) as checkpoints:
        checkpoints.resume()
        resumed.train(checkpoints, epochs)
    # The saved gradients are the average over the processes, so the rest of the accumulation adds up in another order.
    assert_same(run.losses + resumed.losses, expected, **ROUNDING)


def test_two_signals_to_one_process_save_inside_an_accumulation(tmp_path):
    launch(stop_and_resume, 2, "ddp", tmp_path, signal.SIGTERM)
    assert steps_in(tmp_path) == [1, 3]


@slow
@pytest.mark.parametrize(
    "engine, number, options",
    [
        ("zero2", signal.SIGUSR1, {}),
        ("fsdp2", signal.SIGTERM, {"persistent_workers": True, "looks_first": True}),
        ("single", signal.SIGUSR1, {"stateful": True}),
    ],
    ids=["new workers", "persistent workers from before", "torchdata's workers from prepare"],
)
def test_workers_outlive_the_signal(tmp_path, engine, number, options):
    if "stateful" in options:
        pytest.importorskip("torchdata")
    launch(stop_and_resume, processes_for(engine), engine, tmp_path, number, **options)


def signal_during_a_write(folder):
    run, write, may_write = Run("ddp", batches=20), LocalPath.write, threading.Event()

    def held_write(path, chunks, size):
        if path.name.endswith(".safetensors"):
            may_write.wait()
            signal_the_group()
        write(path, chunks, size)

    with mock.patch.object(LocalPath, "write", held_write), pytest.raises(SystemExit, match="143"):
        with Checkpointer(run.accelerator, folder, every=5, keep=None) as checkpoints:
            for batch in run.batches(1):
                if batch == 6:
                    signal_the_group()
                if batch == 8:
                    threading.Timer(0.3, may_write.set).start()
                checkpoints.step()
    assert len(list(folder.glob("step_*/*.done"))) == 4


@slow
def test_a_signal_during_a_write_waits_for_it_and_saves_again(tmp_path):
    launch(signal_during_a_write, 2, tmp_path)
    assert steps_in(tmp_path) == [5, 8]


def stop_inside_an_accumulation_by_hand(folder):
    run = Run("single", batches=12)
    first, second = (Checkpointer(run.accelerator, folder / name) for name in "ab")
    with pytest.raises(SystemExit, match="143"), first, second:
        for index, (_, tokens) in enumerate(run.dataloader, 1):
            run.accelerator.backward(run.model(tokens))
            if index % 5 == 0:
                run.optimizer.step()
                run.optimizer.zero_grad()
            if index == 6:
                signal_the_group()
            first.step()
            second.step()
    assert index == 10


@slow
def test_a_signal_waits_for_an_accumulation_by_hand_and_two_checkpointers_save(tmp_path):
    launch(stop_inside_an_accumulation_by_hand, 1, tmp_path)
    assert steps_in(tmp_path / "a") == steps_in(tmp_path / "b") == [2]


def other_children(folder):
    run = Run("single")
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with pytest.raises(SystemExit, match="143"), Checkpointer(run.accelerator, folder) as checkpoints:
        child = multiprocessing.get_context("fork").Process(target=lambda: signal.raise_signal(signal.SIGTERM))
        child.start()
        child.join()
        assert child.exitcode == -signal.SIGTERM

        # An evaluation on a dataloader that was not prepared, with a signal as its workers start, and no `step` after it.
        next(run.batches(1))
        loader = DataLoader(Tokens(40), num_workers=2, persistent_workers=True)
        batches = iter(loader)
        signal_the_group()
        assert len(list(batches)) == 40
    assert checkpoints.global_step == 1

    # The workers are torch's own again. They are told so through their queue, which another epoch makes them read.
    assert len(list(loader)) == 40
    worker = batches._workers[0]
    worker.terminate()
    worker.join(20)
    assert worker.exitcode == 0


@slow
def test_only_workers_ignore_the_signal_and_only_until_close(tmp_path):
    launch(other_children, 1, tmp_path)
    assert steps_in(tmp_path) == [1]


SCRIPT = """
    import os, signal, sys, time, torch
    from accelerate import Accelerator, Checkpointer

    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 100

        def __getitem__(self, index):
            time.sleep(1000 if index == 9 else 0)
            return index

    if __name__ == "__main__":
        with Checkpointer(Accelerator(cpu=True), "run"):
            loader = torch.utils.data.DataLoader(Rows(), num_workers=1, multiprocessing_context=sys.argv[1])
            batches = iter(loader)
            for index in range(9):
                next(batches)
                if index == 4:
                    os.killpg(0, signal.SIGTERM)
            print(batches._workers[0].pid, flush=True)
"""


@slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_stuck_worker_ends_with_the_job(tmp_path, method):
    (tmp_path / "script.py").write_text(textwrap.dedent(SCRIPT))
    command = [sys.executable, "script.py", method]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, start_new_session=True) as job:
        try:
            worker = int(job.stdout.readline())
            assert job.wait(60) == 143
            wait_until_ended([worker])
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
