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
"""Against the pinned release itself: a loop that never saves gets the same batches, draws and warnings."""

import sys
import types

from state_dict.data_loader_state.random_loops import Program
from state_dict.harness import launch, tiered

import accelerate.accelerator
import accelerate.data_loader
from tools.release import Release


def compare_loops(source, seeds):
    stock = sys.modules["accelerate.stock_data_loader"] = types.ModuleType("accelerate.stock_data_loader")
    stock.__package__ = "accelerate"
    exec(source, vars(stock))
    for seed in seeds:
        program, results = Program.draw(seed), []
        for module in (stock, accelerate.data_loader):
            accelerate.accelerator.prepare_data_loader = module.prepare_data_loader
            made, first = program.cases[0].prepare(seed=0)
            dataloaders = [first, *(case.prepare(2, made)[1] for case in program.cases[1:])]
            assert type(first).__module__ == module.__name__
            results.append((program.run(dataloaders), [dataloader.iteration for dataloader in dataloaders]))
        assert results[0] == results[1], f"seed {seed}: {program}"


@tiered([(1, 0, 30), (1, 30, 200), (2, 200, 250)], quick=[])
def test_random_loops(num_processes, first, last):
    source = Release.pinned().files()["data_loader.py"]
    # Stock's own loop has been seen to hang there, on a process whose persistent workers are never read from.
    seeds = [s for s in range(first, last) if num_processes == 1 or Program.draw(s).name != "persistent_dispatch"]
    launch(compare_loops, num_processes, source, seeds)
