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
"""XLA's wrapper reads batches in a thread, far ahead of the loop."""

import importlib.util
import itertools
import unittest

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from accelerate import Accelerator, DistributedType
from accelerate.utils import set_seed

from ..harness.xla import launch_xla, on_xla, xla_accelerator
from ..resuming import from_bytes, to_bytes
from .dataloader_cases import Numbers, load, no_warnings, observe, run, run_and_save, save


if importlib.util.find_spec("torch_xla") is None:
    pytest.skip("test requires torch_xla", allow_module_level=True)


def prepare(seed, length):
    accelerator = Accelerator()
    assert accelerator.distributed_type == DistributedType.XLA
    set_seed(seed)
    return accelerator, accelerator.prepare(DataLoader(Numbers(length), batch_size=2, shuffle=True))


def resume_behind_the_thread():
    # The thread gets to the end of the short epoch at once, and waits in the middle of the long one.
    for length, pauses in ((9, range(13)), (99, (3, 49, 50, 51, 54))):
        expected, states = run_and_save(*prepare(0, length))
        assert [step[:2] for step in expected] == [(e, b + 1) for e in range(2) for b in range(-(-length // 2))]
        for pause in pauses:
            done, state = states[pause]
            accelerator, dataloader = prepare(1, length)
            with no_warnings():
                load(accelerator, dataloader, state)
                assert run(dataloader) == expected[done:], (length, pause)

        accelerator, dataloader = prepare(0, length)
        steps = []
        for _ in range(2):
            for batch in dataloader:
                steps.append(observe(dataloader, batch))
                if len(steps) == 4:
                    load(accelerator, dataloader, states[2][1])
        assert steps == expected[:4] + expected[2:], length

        accelerator, dataloader = prepare(0, length)
        iterator = iter(dataloader)
        assert len(iterator) == len(dataloader)
        with pytest.raises(TypeError, match="has started to prefetch"):
            save(accelerator, dataloader)
        observe(dataloader, next(iterator))
        del iterator
        state = save(accelerator, dataloader)
        accelerator, dataloader = prepare(1, length)
        with pytest.warns(UserWarning, match="left at batch 1 of epoch 0"):
            load(accelerator, dataloader, state)
        assert run(dataloader) == expected[1:], length

    dataloader.iteration, dataloader.batches_yielded = 5, 7
    assert (dataloader.iteration, dataloader.batches_yielded, dataloader.dataloader.iteration) == (5, 7, 2)
    load(accelerator, dataloader, states[2][1])
    assert dataloader.iteration == 0
    next(iter(dataloader))
    with pytest.warns(UserWarning, match="was left at batch 3 of epoch 0, and this one starts from the beginning"):
        assert len(list(dataloader)) == 50
    load(accelerator, dataloader, states[2][1])
    with pytest.raises(RuntimeError, match="`itertools.cycle` keeps"):
        next(itertools.cycle(dataloader))


def _run_loader(stop_at, file, first_epoch=None, load_at=0):
    """Two epochs of three batches. Only the dataloader syncs, so a step's draws are pending when state is taken."""
    accelerator = xla_accelerator()
    set_seed(0 if file is None else 1)
    model = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.5), nn.Linear(16, 1))
    loader = torch.utils.data.DataLoader(torch.arange(48.0).view(12, 4) / 48, batch_size=4, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1, 0.9), loader)
    assert type(loader).__name__ == "MpDeviceLoaderWrapper"
    if file is not None and not load_at:
        accelerator.load_from_state_dict(from_bytes(file))
    losses, files = [], []
    for epoch in range(loader.iteration if first_epoch is None else first_epoch, 2):
        loader.set_epoch(epoch)
        for batch in loader:
            losses.append(model(batch).square().mean())
            accelerator.backward(losses[-1])
            optimizer.step()
            optimizer.zero_grad()
            if len(losses) in stop_at:
                files.append(to_bytes(accelerator.get_state_dict()))
            if len(losses) == load_at:
                accelerator.load_from_state_dict(from_bytes(file))
    return [loss.item() for loss in losses], files


class PrefetchTest(unittest.TestCase):
    def test_the_position_is_that_of_the_loop(self):
        launch_xla(resume_behind_the_thread)

    def test_prepared_dataloader(self):
        expected, _ = on_xla(_run_loader, (), None)
        losses, files = on_xla(_run_loader, (2, 3, 4), None)
        assert losses == expected, "Taking the state changed the run"
        for stop, file in [(2, files[0]), (4, files[2])]:
            assert on_xla(_run_loader, (), file)[0] == expected[stop:], f"Stopped after {stop} batches"

    def test_prepared_dataloader_on_its_last_batch(self):
        losses, (file,) = on_xla(_run_loader, (3,), None)
        assert on_xla(_run_loader, (), file)[0] == losses[3:]
        assert on_xla(_run_loader, (), file, 0)[0] == losses[3:], "In a loop that counts its own epochs"
        assert on_xla(_run_loader, (), file, 0, 2)[0][2:] == losses[3:], "Loaded inside the loop"
