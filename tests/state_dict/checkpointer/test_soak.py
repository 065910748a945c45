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
Stops a run again and again, at random moments. `SOAK_STOPS` says how often, and `SOAK_SEED` picks other moments.

    SOAK_STOPS=20 RUN_SLOW=1 pytest tests/state_dict/checkpointer/test_soak.py -s
"""

import contextlib
import os
import random
import signal
import threading
import time

import fsspec
import psutil
import pytest
import torch
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.utils.data import DataLoader

from accelerate import Checkpointer, DataLoaderConfiguration
from accelerate.commands.launch import launch_command, launch_command_parser
from accelerate.state_dict.checkpointer.folders import RunFolder
from accelerate.test_utils.testing import slow
from accelerate.utils import is_deepspeed_available

from ..harness import NUM_GPUS, ROUNDING, Model, assert_same, launch, launch_outcomes, make_accelerator, reserved_port
from . import soak_script
from .runs import Tokens, wait_until_ended


STOPS, SEED = int(os.environ.get("SOAK_STOPS", 2)), int(os.environ.get("SOAK_SEED", 0))
pytestmark = pytest.mark.time_limit(300 + 60 * STOPS)


@pytest.fixture(params=["shared disk", "bucket", "own disks"])
def path(request, tmp_path):
    if request.param == "bucket":
        return f"{request.getfixturevalue('bucket').url}/run"
    return str(tmp_path / ("run" if request.param == "shared disk" else "machine_{rank}"))


def random_signals(chance, count):
    """Each kind comes up in each pair."""
    pairs = (chance.sample([signal.SIGTERM, signal.SIGKILL], 2) for _ in range(count))
    return [number for pair in pairs for number in pair][:count]


def batches_in(folder):
    return list(map(int, (folder / "progress").read_text().split()))


def accelerate_launch(folder, arguments, forks, stop=None):
    """
    Is the launcher, and returns its exit status. With `forks`, the ranks are forked from it and need not import torch, but
    torchrun then signals only them and not their workers. `stop` is a signal, the batches and then the seconds after
    which it comes, and for SIGKILL the ranks that get it.
    """
    os.chdir(folder)
    (folder / "progress").write_text("")
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "TORCHELASTIC_USE_AGENT_STORE"):
        del os.environ[name]
    os.environ.update(ACCELERATE_USE_CPU="true", CUDA_VISIBLE_DEVICES="")
    if forks:
        os.environ.update(PET_RUN_PATH="1", PET_START_METHOD="fork")
    members = []

    def send(number, batches, seconds, ranks):
        while len(batches_in(folder)) < batches:
            time.sleep(0.002)
        time.sleep(seconds)
        members.extend(child.pid for child in psutil.Process().children(recursive=True))
        if number == signal.SIGTERM:
            os.kill(os.getpid(), number)
        else:
            trainers = psutil.Process().children()
            for victim in [each for rank in ranks for each in (trainers[rank], *trainers[rank].children())]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    victim.kill()

    if stop:
        threading.Thread(target=send, args=stop, daemon=True).start()
    # `--multi_gpu` selects torchrun, and the environment keeps the processes on the CPU.
    options = "--multi_gpu --num_processes=2 --main_process_ip=127.0.0.1".split()
    try:
        with reserved_port() as port:
            command = [*options, f"--main_process_port={port}", soak_script.__file__, *map(str, arguments)]
            launch_command(launch_command_parser().parse_args(command))
    except SystemExit as exit:
        return exit.code, members
    except ChildFailedError:
        return 1, members
    return 0, members


EPOCHS = 2 * STOPS + 4
# A process that has started CUDA cannot be forked.
FORKS = not NUM_GPUS


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uninterrupted")
    assert launch(accelerate_launch, 1, folder, [folder / "run", EPOCHS, 0], FORKS)[0][0] == 0
    return torch.load(folder / "weights.pt")


@slow
def test_a_run_that_is_stopped_at_random_ends_with_the_same_weights(tmp_path, path, uninterrupted):
    chance, run = random.Random(SEED), RunFolder(path.format(rank=0))
    # New interpreters take most of the time, so only one kind of storage gets them.
    forks = FORKS and path != str(tmp_path / "run")
    last, last_number, repeated = 0, None, 0
    for number in [*random_signals(chance, STOPS), None]:
        ranks = chance.choice([[0], [1], [0, 1]])
        stop = number and (number, chance.randint(1, soak_script.BATCHES), chance.uniform(0, 0.02), ranks)
        # Once there is a save, another seed would show whatever it lacks.
        seed = chance.randrange(1, 100) if run.survey().candidates else 0
        ((status, members),) = launch(accelerate_launch, 1, tmp_path, [path, EPOCHS, seed], forks, stop)
        assert status == {signal.SIGTERM: 143, signal.SIGKILL: 1, None: 0}[number]
        wait_until_ended(members)
        batches = batches_in(tmp_path)
        # A kill loses at most the save that was being written and the batches since: two intervals, each of up to 9.
        assert 0 <= last + 1 - batches[0] <= (0 if last_number == signal.SIGTERM else 18)
        last, last_number, repeated = batches[-1], number, repeated + last + 1 - batches[0]
    assert_same(torch.load(tmp_path / "weights.pt"), uninterrupted, rtol=0, atol=1e-10)
    assert len(run.root.names()) == 2
    print(f"SOAK {STOPS} stops in {last} batches, of which {repeated} were repeated")


SAMPLES, BATCH_SIZE = 60, 12
SETUPS = [("single", 1), ("ddp", 3), ("fsdp1", 2), ("fsdp2", 2), ("fsdp2", 3)]
if is_deepspeed_available():
    SETUPS += [("zero2", 2), ("zero3", 3)]


class History(list):
    """The samples of each batch, as all processes together have seen them."""

    def state_dict(self):
        return {"batches": list(self)}

    def load_state_dict(self, state):
        self[:] = state["batches"]


def new_model_and_optimizer():
    torch.manual_seed(0)
    model = Model()
    return model, torch.optim.SGD([param for param in model.parameters() if param.requires_grad], 0.01, momentum=0.9)


def train_until_stopped(engine, path, epochs, stop):
    """`stop` is a signal, the batches and then the seconds after which it comes, and the rank that gets it."""
    config = DataLoaderConfiguration(split_batches=True, use_seedable_sampler=True)
    accelerator = make_accelerator(engine, gradient_accumulation_steps=2, dataloader_config=config)
    dataloader = DataLoader(Tokens(SAMPLES, augments=False), BATCH_SIZE, shuffle=True, num_workers=1)
    model, optimizer, dataloader = accelerator.prepare(*new_model_and_optimizer(), dataloader)
    accelerator.register_for_checkpointing(history := History())
    # Only a run that is going to be stopped needs many saves.
    every = 1 if stop else 20
    with Checkpointer(accelerator, path.format(rank=accelerator.process_index), every=every, keep=3) as checkpoints:
        checkpoints.resume()
        first = len(history)
        for _ in range(dataloader.iteration, epochs):
            for samples, tokens in dataloader:
                with accelerator.accumulate(model):
                    accelerator.backward(model(tokens))
                    optimizer.step()
                    optimizer.zero_grad()
                history.append(accelerator.gather(samples).tolist())
                if stop and len(history) - first == stop[1] and accelerator.process_index == stop[3]:
                    threading.Timer(stop[2], os.killpg, (os.getpid(), stop[0])).start()
                checkpoints.step()
    return list(history), accelerator.get_state_dict(model, form="full")


def damage_the_newest(path, chance):
    """Returns the name of the folder, or `None` if no save would be left or the next job would not meet the damage."""
    run = RunFolder(path)
    whole = [candidate.name for candidate in run.survey().candidates]
    # A kill just before the last record leaves a save that loads, but that damage would turn into an unfinished one.
    if len(whole) < 2 or not run.newest(whole[0]):
        return None
    storage, file = fsspec.url_to_fs(f"{run.path(whole[0])}/{run.newest(whole[0]).finished[0].name}")
    data = storage.cat_file(file)
    middle = len(data) // 2
    storage.rm_file(file)
    if rest := chance.choice([None, data[:middle], data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]]):
        storage.pipe_file(file, rest)
    return whole[0]


@slow
def test_a_run_that_moves_and_loses_saves_sees_each_sample_once(path):
    chance, epochs, damaged = random.Random(SEED), 3 * STOPS + 10, set()
    setups = [setup for _ in range(STOPS) for setup in chance.sample(SETUPS, len(SETUPS))]
    for number, (engine, count) in zip(random_signals(chance, STOPS + 1), setups):
        stop = number, chance.randint(6, 9), chance.uniform(0, 0.01), chance.randrange(count)
        # Only the launcher ends a process that waits in the store for a killed peer, or for a peer that has raised.
        outcomes = launch_outcomes(train_until_stopped, count, engine, path, epochs, stop, until_a_death=True)
        if number == signal.SIGTERM:
            assert [outcome and getattr(outcome.error, "code", None) for outcome in outcomes] == [143] * count, (
                outcomes
            )
        else:
            assert getattr(outcomes[stop[3]], "exit_code", None) == -signal.SIGKILL, outcomes
        damaged |= {damage_the_newest(path.format(rank=0), chance)} - {None}
    history, weights = launch(train_until_stopped, 2, "ddp", path, epochs, None)[0]
    assert damaged and RunFolder(path.format(rank=0)).survey().damaged == damaged

    seen = torch.tensor(history).view(epochs, -1, BATCH_SIZE)
    assert all(sorted(epoch.flatten().tolist()) == list(range(SAMPLES)) for epoch in seen)
    (model, optimizer), rows = new_model_and_optimizer(), Tokens(SAMPLES).rows
    for epoch in seen:
        for accumulation in epoch.split(2):
            sum(model(rows[samples]) / 2 for samples in accumulation).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_same(dict(weights), dict(model.state_dict()), **ROUNDING)
    print(f"SOAK {STOPS + 1} stops and {len(damaged)} damaged saves in {epochs} epochs")
