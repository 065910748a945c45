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
"""`write_state_dict`: whatever happens to a writer, the folder has one whole state."""

import errno
import itertools
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
import unittest
import warnings
from collections import OrderedDict
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors import safe_open

from accelerate.state_dict.files import commit, job, own, progress, safetensors_io
from accelerate.state_dict.files.folder import Listing
from accelerate.state_dict.files.storage import locate
from accelerate.test_utils.testing import slow
from accelerate.utils import PerProcess, read_state_dict, write_state_dict

from ..checks import Box
from ..harness import Job, assert_same, launch, make_accelerator, temporary_folder, tiered
from .saves import check_random_kills, files_in, step_in, steps, write_all


DISK_CALLS = {"mkdir", "open", "write", "flush", "fsync", "unlink"}


def refuse_like_a_mounted_bucket():
    """From now on this process cannot rename or link a file, or open one for writing that exists."""

    def hook(event, args):
        writes = event == "open" and not isinstance(args[0], int) and args[2] & (os.O_WRONLY | os.O_RDWR)
        is_refused = event in ("os.rename", "os.link", "os.truncate") or (writes and os.path.isfile(args[0]))
        if is_refused and "state-" in str(args[0]):
            raise PermissionError(errno.EPERM, "Operation not permitted")

    sys.addaudithook(hook)


def killed_before(count, state, folder):
    """Writes in a child that gets SIGKILL before its `count`th call to the disk. Returns whether it got that far."""
    calls = itertools.count()

    def watch(frame, event, function):
        if event == "c_call" and function.__name__ in DISK_CALLS and next(calls) == count:
            os.kill(os.getpid(), signal.SIGKILL)

    if not (child := os.fork()):
        try:
            sys.setprofile(watch)
            write_state_dict(state, folder)
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code != 0


def kill_at_each_step(before, state, folder):
    """Leaves a folder for each kill, and one for the write that was not killed."""
    write_state_dict(state, folder / "warm-up")
    refuse_like_a_mounted_bucket()
    for count in itertools.count():
        for earlier in before:
            job.has_progress = False
            write_state_dict(earlier, folder / str(count))
        job.has_progress = False
        if not killed_before(count, state, folder / str(count)):
            return count + 1


def _small():
    accelerator = make_accelerator("fsdp2")
    model = accelerator.prepare(torch.nn.Linear(3, 4, bias=False))
    states = []
    for step in range(3):
        model.weight.data.fill_(step)
        states.append([accelerator.get_state_dict(model, form=form) for form in ("full", "sharded")])
    return states


@cache
def small():
    """For each of three steps, what the processes write in each form. All weights are the step's number."""
    return [{"full": [a[0]], "sharded": [a[1], b[1]]} for a, b in zip(*launch(_small, 2))]


def small_step_in(folder):
    try:
        weight = read_state_dict(folder, form="full")["weight"]
    except FileNotFoundError:
        return None
    assert_same(weight, torch.full((4, 3), weight[0, 0].item()))
    return weight[0, 0].item()


class KillTest(unittest.TestCase):
    @tiered(itertools.product(["nothing", "full", "sharded"], ["full", "sharded"]), quick=[("sharded", "sharded")])
    def test_a_kill_at_any_step_leaves_a_whole_state(self, old, new):
        root = temporary_folder(self)
        *others, last = small()[1][new]
        (count,) = launch(kill_at_each_step, 1, [*small()[0].get(old, ()), *others], last, root)
        folders = [root / str(i) for i in range(count)]
        found = list(map(small_step_in, folders))
        switch = found.index(1)
        assert found == [None if old == "nothing" else 0] * switch + [1] * (count - switch) and 5 < switch < count - 2
        for folder in folders:
            for state in small()[2][new]:
                write_state_dict(state, folder)
            assert small_step_in(folder) == 2 and len(files_in(folder)) == len(small()[2][new])


@slow
@pytest.mark.parametrize("set_up", [tuple, refuse_like_a_mounted_bucket])
def test_kills_at_random_moments(tmp_path, set_up):
    check_random_kills(tmp_path, 30, set_up)


def test_nothing_is_removed_before_the_new_save_is_on_the_disk(tmp_path, monkeypatch):
    events = []

    def record(owner, name, describe):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda first, *rest: (events.append(describe(first)), real(first, *rest))[1])

    def synced(file):
        inode = os.fstat(file if isinstance(file, int) else file.fileno()).st_ino
        kind = {tmp_path.stat().st_ino: "parent", folder.stat().st_ino: "folder"}.get(inode, "file")
        return f"sync {kind} with {len(list(folder.glob('*.done')))} records"

    folder = tmp_path / "checkpoint"
    record(os, "fsync", synced)
    record(type(folder), "unlink", lambda path: f"remove {path.suffix}")
    for step in range(2):
        write_state_dict({"step": step}, folder)
    first, second = (
        [f"sync file with {n} records", f"sync folder with {n} records", f"sync folder with {n + 1} records"]
        for n in range(2)
    )
    assert events == ["sync parent with 0 records", *first, *second, "remove .done", "remove .safetensors"]


@pytest.mark.parametrize("fast", [0, 1])
def test_a_process_may_be_saves_ahead(tmp_path, fast):
    write_all(steps()[0], tmp_path)
    for step in steps()[1:]:
        write_state_dict(step.sharded[fast], tmp_path)
        assert step_in(tmp_path) == 0
    for i in (1, 2, 3):
        write_state_dict(steps()[i].sharded[1 - fast], tmp_path)
        assert step_in(tmp_path) == i and len(files_in(tmp_path)) == 2 + 3 - i


def test_the_last_save_wins_whatever_its_form_and_step(tmp_path):
    first, second, third, _ = steps()
    write_all(third, tmp_path)
    # The second process is already at the save after the full one.
    write_state_dict(first.sharded[1], tmp_path)
    write_state_dict(second.full, tmp_path)
    assert step_in(tmp_path) == 1
    write_state_dict(first.sharded[0], tmp_path)
    assert step_in(tmp_path) == 0
    write_all(third, tmp_path)
    write_all(third, tmp_path)
    assert step_in(tmp_path) == 2 and len(files_in(tmp_path)) == 2
    write_state_dict(second.sharded, tmp_path)
    assert step_in(tmp_path) == 1 and len(files_in(tmp_path)) == 1
    with pytest.raises(ValueError, match="several processes"):
        write_state_dict([first.sharded[0], second.sharded[1]], tmp_path)


@slow
@pytest.mark.filterwarnings("ignore:.*never completed")
@pytest.mark.parametrize("seed", range(4))
def test_random_jobs_with_kills_and_other_sizes(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    rng, ids = random.Random(seed), itertools.count(1)
    sizes, finished, latest, folder = {}, {}, 0, locate(tmp_path)
    # The clocks of the machines disagree.
    monkeypatch.setattr(commit, "time", SimpleNamespace(time_ns=lambda: rng.randrange(1000) * 1000))

    def process(rank, saves):
        for save in saves:
            if rank < sizes[save]:
                # Neither the ids nor their order say anything.
                part = commit.begin(folder, f"{save * 7919 % 10007:08}{save:08}", rank, sizes[save], rank, False)
                yield
                commit.finish(folder, part, (), 0)
                finished[save] = finished.get(save, 0) + 1
                yield

    for run in range(40):
        size, is_killed = rng.randint(1 + (run == 39), 4), run < 39 and rng.random() < 0.7
        saves = [next(ids) for _ in range(rng.randint(1, 4))]
        sizes |= {save: rng.choice([1, size, size]) if run < 39 else size for save in saves}
        running = [process(rank, saves) for rank in range(size)]
        while running and not (is_killed and rng.random() < 0.1):
            if next(chosen := rng.choice(running), "end"):
                running.remove(chosen)
            latest = max((save for save, count in finished.items() if count == sizes[save]), default=0)
            newest = Listing(folder).newest
            assert (int(newest.parts[0].save_id[8:]) if newest else 0) == latest
    assert latest == saves[-1] and len(files_in(tmp_path)) == size


def test_saves_that_never_complete_warn(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for step in steps()[:3]:
            write_state_dict(step.sharded[0], tmp_path)
    with pytest.warns(UserWarning, match=r"never completed.*00001-of-00002"):
        write_state_dict(steps()[3].sharded[0], tmp_path)


def test_saves_that_are_copied_together_keep_their_order(tmp_path):
    for step in range(3):
        write_state_dict({"step": step}, tmp_path / "durable")
    write_state_dict({"step": 3}, tmp_path / "local")
    shutil.copytree(tmp_path / "local", tmp_path / "durable", dirs_exist_ok=True)
    assert read_state_dict(tmp_path / "durable") == {"step": 3}


def test_a_folder_of_version_1_takes_new_saves(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "format_v1/written_sharded", tmp_path, dirs_exist_ok=True)
    write_state_dict(steps()[0].sharded[0], tmp_path)
    assert read_state_dict(tmp_path)["epoch"] == 7
    write_state_dict(steps()[0].sharded[1], tmp_path)
    assert step_in(tmp_path) == 0 and len(files_in(tmp_path)) == 2


def test_other_files_stay(tmp_path):
    write_state_dict(steps()[0].full, tmp_path)
    (ours,) = files_in(tmp_path)
    names = ["notes.txt", "model.safetensors", f"{ours.name}.bak", f"old-{ours.name}", ours.name.replace("-0000", "-")]
    for name in names:
        shutil.copy(ours, tmp_path / name)
    write_all(steps()[1], tmp_path)
    assert step_in(tmp_path) == 1
    assert not ours.exists() and all((tmp_path / name).exists() for name in names)
    with pytest.raises(NotADirectoryError, match="takes a folder"):
        write_state_dict(steps()[0].full, tmp_path / "notes.txt")


def test_a_state_that_was_read_outlives_its_files(tmp_path):
    write_state_dict(steps()[0].full, tmp_path)
    state = read_state_dict(tmp_path)
    write_all(steps()[1], tmp_path)
    assert_same(state, steps()[0].full)


@slow
def test_a_reader_beside_a_writer_always_gets_a_save(tmp_path):
    def write(step):
        write_state_dict({"values": torch.full((5,), step)}, tmp_path)

    def write_the_rest():
        for step in range(1, 100):
            write(step)
            # On a fast disk, each save could be replaced before the reader has opened it.
            while step % 33 == 0 and step not in seen and not has_stopped.is_set():
                time.sleep(0.001)

    write(0)
    seen, has_stopped = [], threading.Event()
    (writer := threading.Thread(target=write_the_rest)).start()
    try:
        while writer.is_alive():
            seen.append(read_state_dict(tmp_path)["values"][0].item())
    finally:
        has_stopped.set()
        writer.join()
    assert seen == sorted(seen) and {33, 66, 99} <= set(seen)


def test_a_reader_whose_save_is_removed_takes_the_next(tmp_path, monkeypatch):
    def read_after_a_save(*args):
        monkeypatch.undo()
        write_all(steps()[1], tmp_path)
        return own.read_save(*args)

    write_all(steps()[0], tmp_path)
    monkeypatch.setattr(own, "read_save", read_after_a_save)
    assert step_in(tmp_path) == 1


def fill_the_disk(folder):
    write_state_dict({"step": 1}, folder)
    # A write beyond this limit stops part of the way, as on a full disk.
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, resource.RLIM_INFINITY))
    large = {"step": 2, "weight": torch.ones(1 << 20)}
    with pytest.raises(OSError, match=str(folder)):
        write_state_dict(large, folder)
    # An error that the caller has seen is not raised again, and any other is.
    assert write_state_dict(large, folder, blocking=False).exception().errno == errno.EFBIG
    write_state_dict({"step": 1}, folder)
    write_state_dict(large, folder, blocking=False)
    with pytest.raises(OSError, match="from the previous write"):
        write_state_dict({"step": 3}, folder)
    assert read_state_dict(folder) == {"step": 1} and len(files_in(folder)) == 1
    write_state_dict({"step": 4}, folder)
    assert read_state_dict(folder) == {"step": 4}


def test_a_full_disk_raises_and_keeps_the_previous_save(tmp_path):
    launch(fill_the_disk, 1, tmp_path)


@contextmanager
def held_writes():
    """Background writes wait until the block ends, or until the event that it gives is set."""
    ready, finish = threading.Event(), commit.finish
    try:
        with mock.patch.object(commit, "finish", lambda *args: (ready.wait(), finish(*args))):
            yield ready
    finally:
        ready.set()


@pytest.fixture
def slow_disk():
    with held_writes() as ready:
        yield ready


def test_background_writes_keep_their_order_and_their_dict(tmp_path, slow_disk):
    state = {"step": 1}
    first = write_state_dict(state, tmp_path, blocking=False)
    state["step"] = 2
    assert not first.done() and not first.cancel()
    slow_disk.set()
    assert first.result() is None and read_state_dict(tmp_path) == {"step": 1}
    for step in range(10):
        last = write_state_dict({"step": step}, tmp_path, blocking=False)
    last.result()
    assert read_state_dict(tmp_path) == {"step": 9} and len(files_in(tmp_path)) == 1


def reuse_at_once(folder):
    trained = Job(make_accelerator("single"))
    get = trained.accelerator.get_state_dict
    for form in ("full", "sharded"):
        trained.train(1)
        expected, state, other = get(), get(form=form), get(form=form)
        with held_writes() as ready:
            writing = write_state_dict(state, folder / form, blocking=False)
            # A snapshot is not copied, and only a get into that snapshot waits.
            assert writing.tensor_ids
            trained.train(1)
            get(form=form, out=other)
            assert not writing.done()
            threading.Timer(0.3, ready.set).start()
            get(form=form, out=state)
        writing.result()
        assert_same(read_state_dict(folder / form, form="full"), expected)


def write_tied_snapshot(folder):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    model[1].weight = model[0].weight
    write_state_dict(make_accelerator("single").get_state_dict({"model": model}), folder, blocking=False).result()
    weights = read_state_dict(folder, form="full")["model"]
    assert weights["0.weight"] is weights["1.weight"]
    assert_same(weights["0.weight"], model[0].weight.data)


def test_a_background_write_stores_a_tied_weight_once(tmp_path):
    launch(write_tied_snapshot, 1, tmp_path)


def write_adopted_snapshots(folder):
    accelerator, model = make_accelerator("single"), torch.nn.Linear(3, 3)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    state = accelerator.get_state_dict({"model": model, "optimizer": optimizer})
    with held_writes():
        writing = write_state_dict(state, folder, blocking=False)
        assert len(writing.tensor_ids) == 8
    writing.result()
    # Now the weights serve as an average, and the optimizer steps the tensors of the snapshot.
    for tensor in state["model"].values():
        tensor.mul_(0.5)
    optimizer.state[model.bias] = state["optimizer"]["state"]["bias"]
    live = {"model": state["model"], "optimizer": optimizer.state_dict()}
    with held_writes():
        assert not write_state_dict(live, folder, blocking=False).tensor_ids


def test_a_snapshot_that_training_uses_is_copied(tmp_path):
    launch(write_adopted_snapshots, 1, tmp_path)


def test_a_get_waits_for_the_write_of_its_out(tmp_path):
    launch(reuse_at_once, 1, tmp_path)


def test_live_tensors_are_copied_before_a_background_write(tmp_path, slow_disk):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    model[1].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    writing = write_state_dict({"in a tuple": (model.state_dict(),)}, tmp_path, blocking=False)
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    slow_disk.set()
    writing.result()
    (read,) = read_state_dict(tmp_path)["in a tuple"]
    assert_same(read, expected)
    assert read["0.weight"] is read["1.weight"]


EXITS = {
    "waits": ("save()", 0),
    "fails unseen": ("fill_disk(); save()", 1),
    "fails and is seen": ("save().result(); fill_disk(); save().exception()", 0),
    "starts at exit": ("atexit.register(save)", 0),
    "fails at exit": ("fill_disk(); atexit.register(save)", 1),
    "fails in a child": (
        "import multiprocessing as mp; child = mp.get_context('fork').Process(target=lambda: (fill_disk(), save()))\n"
        "child.start(); child.join(); sys.exit(child.exitcode)",
        1,
    ),
    "raises at exit": ("fill_disk(); atexit.register(write_state_dict, {'step': 1}, sys.argv[1])", 1),
}


@slow
@pytest.mark.parametrize("name", EXITS)
def test_the_last_write_decides_the_exit_status(tmp_path, name):
    program, status = EXITS[name]
    code = (
        "import atexit, os, resource, sys, time; from accelerate.utils import write_state_dict\n"
        "sync = os.fsync; os.fsync = lambda file: (time.sleep(0.2), sync(file))\n"
        "def fill_disk(): resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))\n"
        "def save(): return write_state_dict({'step': 1}, sys.argv[1], blocking=False)\n"
    )
    ran = subprocess.run([sys.executable, "-B", "-c", code + program, tmp_path], capture_output=True, timeout=120)
    assert ran.returncode == status, ran.stderr
    assert b"File too large" in ran.stderr if status else read_state_dict(tmp_path) == {"step": 1}


@pytest.mark.parametrize("limit", [10_000, 100])
def test_a_file_is_ordinary_safetensors_however_long_its_header(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(safetensors_io, "_MAX_HEADER_BYTES", limit)
    state = {"a": torch.arange(5.0), "#checksums": torch.ones(2, dtype=torch.int16), "#safetensors": torch.tensor(1)}
    write_state_dict(state, tmp_path)
    for path in (tmp_path, *files_in(tmp_path)):
        assert_same(read_state_dict(path), state)
    with safe_open(files_in(tmp_path)[0], "pt") as file:
        assert torch.equal(file.get_tensor("a"), state["a"]) if limit > 100 else len(file.keys()) == 2


def write_replicas(engine, folder):
    accelerator = make_accelerator(engine)
    rank = accelerator.process_index
    model = torch.nn.Sequential(*(torch.nn.Linear(1100, 1100) for _ in range(4)), torch.nn.BatchNorm1d(1100))
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    accelerator.backward(model(torch.randn(2, 1100)).sum())
    optimizer.step()
    targets = {"model": model, "optimizer": optimizer, "own": PerProcess(Box(seen=torch.full((3,), rank)))}
    for name in ("equal", "diverged"):
        # Each process has its own buffers, and those of the main process count.
        for buffer in model.buffers():
            buffer.zero_().view(-1)[-1] = rank
        state = accelerator.get_state_dict(targets, form="sharded")
        write_state_dict(state, folder / name)
        assert all(stack is not None for stack in state[f"process_{rank}"]["tensors"])
        full = accelerator.get_state_dict(targets, all_processes=True)
        accelerator.wait_for_everyone()
        assert_same(read_state_dict(folder / name, form="full"), full)
        # As with local SGD. The save must have the weights of one process, and no mixture.
        for parameter in model.parameters():
            parameter.data += rank
    return 3 * sum(parameter.numel() * 4 for parameter in model.parameters())


class ReplicasTest(unittest.TestCase):
    @tiered([("ddp", 3), ("hsdp", 4)], quick=[("ddp", 3)])
    def test_each_replica_is_written_once(self, engine, processes):
        folder = temporary_folder(self)
        total = launch(write_replicas, processes, engine, folder)[0]
        sizes = [path.stat().st_size for path in files_in(folder / "equal")]
        assert total < sum(sizes) < 1.01 * total and max(sizes) < 1.3 * total / processes


def test_a_long_read_or_write_shows_a_bar_on_a_terminal(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    for is_terminal in (False, True):
        monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
        write_state_dict({"weight": torch.ones(3)}, tmp_path)
        read_state_dict(tmp_path, form="full")
        shown = capsys.readouterr().err
        assert "Writing the checkpoint" in shown and "Reading the checkpoint" in shown if is_terminal else not shown


def test_an_empty_state_writes_nothing(tmp_path):
    assert write_state_dict({}, tmp_path / "a") is None
    assert write_state_dict({}, tmp_path / "a", blocking=False).result() is None
    assert not list(tmp_path.iterdir())


def test_values_come_back(tmp_path):
    weight = torch.arange(12.0).view(3, 4)
    state = {
        "tensors": [weight, weight, weight.t(), weight[1, ::4], torch.empty(0, 3), torch.tensor(True), weight.half()],
        "rare": [weight.to(torch.float8_e4m3fn), weight.to(torch.uint16), torch.tensor([1j], dtype=torch.complex128)],
        "": {0: None, "0": (b"\xff", float("inf"), 1 << 70), ("piece", 0, 0): ["piece", 0, 0]},
        "module": torch.nn.BatchNorm1d(2).state_dict(),
    }
    write_state_dict(state, tmp_path)
    read = read_state_dict(tmp_path)
    assert_same(read, state)
    assert read["tensors"][0] is read["tensors"][1]
    assert read["module"]._metadata == OrderedDict({"": {"version": 2}})
    with pytest.raises(TypeError, match="Cannot flatten `function`"):
        write_state_dict({"function": print}, tmp_path)
    with pytest.raises(TypeError, match="order of the arguments"):
        write_state_dict(str(tmp_path), state)
    assert_same(read_state_dict(tmp_path), state)
    assert len(files_in(tmp_path)) == 1


def test_sharded_dicts_inside_a_dict_of_the_users(tmp_path):
    first, second, *_ = steps()
    for rank in (1, 0):
        state = {"epoch": 3, "states": [first.sharded[rank], {**second.sharded[rank], "note": "b"}]}
        write_state_dict(state, tmp_path)
    assert len(files_in(tmp_path)) == 2
    expected = {"epoch": 3, "states": [first.full, {**second.full, "note": "b"}]}
    assert_same(read_state_dict(tmp_path, form="full"), expected)
    for rank in (1, 0):
        write_state_dict((first.sharded[rank], 5, list(second.sharded)), tmp_path)
    assert_same(read_state_dict(tmp_path, form="full"), (first.full, 5, second.full))


def write_from_every_process(folder):
    trained = Job(make_accelerator("ddp"))
    accelerator = trained.accelerator
    for _ in range(5):
        trained.train(1)
        state = accelerator.get_state_dict(all_processes=True)
        writing = write_state_dict(state, folder, blocking=False)
    writing.result()
    accelerator.wait_for_everyone()
    assert_same(read_state_dict(folder), state)
    built = {**accelerator.get_state_dict(), "epoch": torch.tensor(1)}
    for process in range(2):
        if accelerator.process_index == process:
            with pytest.warns(UserWarning, match="Process 1 writes nothing") if process else nullcontext():
                write_state_dict(built, folder)
        accelerator.wait_for_everyone()
    assert_same(read_state_dict(folder), {**state, "epoch": torch.tensor(1)})


def test_every_process_may_write_a_whole_state_but_not_a_hollow_one(tmp_path):
    launch(write_from_every_process, 2, tmp_path)
