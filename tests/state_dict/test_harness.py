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
"""The other tests are only as good as the harness: it must run the real engines, and notice what goes wrong."""

import os
import signal
import subprocess
import sys
import time
import unittest

import psutil
import pytest
import torch
from parameterized import parameterized

from accelerate.test_utils.testing import slow

from .harness import (
    assert_same,
    launch,
    launch_outcomes,
    make_accelerator,
)


# As `sitecustomize.py`, this makes every new interpreter see two GPUs, and note who would have started CUDA.
TWO_GPUS = """
import os, traceback, types
import torch

starts = []

def start(*args, **kwargs):
    callers = [frame.filename for frame in traceback.extract_stack() if frame.name == "<module>"]
    starts.append((os.getpid(), callers[-1:]))

def properties(device=None):
    start()
    return types.SimpleNamespace(name="GPU", major=9, minor=0, total_memory=1 << 36, multi_processor_count=1)

def inherited_starts():
    return [caller for pid, caller in starts if pid != os.getpid()]

torch.version.cuda = torch.version.cuda or "13.0"
torch.cuda.is_available = lambda: True
torch.cuda.device_count = lambda: 2
torch.cuda.current_device = lambda: start() or 0
torch.cuda.get_device_properties = properties
torch.cuda._lazy_init = start
"""


def add_ranks(offset):
    accelerator = make_accelerator("ddp")
    total = accelerator.reduce(torch.tensor(accelerator.process_index + offset, device=accelerator.device))
    return total.cpu(), accelerator.num_processes


def end_as_told(*endings):
    ending = endings[int(os.environ["RANK"])]
    if ending == "raise":
        raise KeyError("lost")
    if ending == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(ending)
    return ending


def hang(folder):
    (folder / str(os.getpid())).touch()
    time.sleep(600)


class LaunchTest(unittest.TestCase):
    @pytest.fixture(autouse=True)
    def use_tmp_path(self, tmp_path):
        self.tmp_path = tmp_path

    def test_processes_form_a_group(self):
        results = launch(add_ranks, "all", offset=10)
        count = len(results)
        assert count >= 2
        assert_same(results, [(torch.tensor(sum(range(10, 10 + count))), count)] * count)

    def test_an_exception_fails_the_test_without_waiting_for_the_others(self):
        with pytest.raises(AssertionError, match=r"(?s)^Process 1 raised.*end_as_told.*KeyError: 'lost'"):
            launch(end_as_told, 2, 600, "raise")

    def test_a_death_fails_the_test(self):
        with pytest.raises(AssertionError, match="^Process 0 died with exit code -9"):
            launch(end_as_told, 2, "die", 600)

    @slow
    def test_a_timeout_shows_where_and_leaves_no_process(self):
        with pytest.raises(AssertionError, match=r"(?s)Timed out.*Process 0.* in hang.*Process 1.* in hang"):
            launch(hang, 2, self.tmp_path, timeout=4)
        assert [psutil.pid_exists(int(path.name)) for path in self.tmp_path.iterdir()] == [False, False]

    @slow
    def test_with_gpus_no_process_is_forked_from_one_that_has_started_cuda(self):
        (self.tmp_path / "sitecustomize.py").write_text(TWO_GPUS)
        program = (
            f"import sitecustomize; from {__package__}.harness import NUM_GPUS, launch; "
            "print(NUM_GPUS, launch(sitecustomize.inherited_starts, 1))"
        )
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(self.tmp_path), *sys.path])}
        output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
        assert output.splitlines()[-1] == "2 [[]]"

    def test_outcomes_outlast_a_failure(self):
        raised, died, returned = launch_outcomes(end_as_told, 3, "raise", "die", 0.5)
        assert isinstance(raised.error, KeyError) and not raised.died
        assert died.died and died.error is None
        assert returned.value == 0.5

    def test_a_death_may_end_the_job(self):
        died, waiting = launch_outcomes(end_as_told, 2, "die", 600, until_a_death=True)
        assert died.died and waiting is None


class AssertSameTest(unittest.TestCase):
    @parameterized.expand(
        [
            ("last_bit", torch.tensor(1.0), torch.tensor(1.0).nextafter(torch.tensor(2.0))),
            ("sign_of_zero", torch.tensor(0.0), torch.tensor(-0.0)),
            ("dtype", torch.ones(1), torch.ones(1).double()),
            ("shape", torch.ones(1), torch.ones(1, 1)),
            ("float", 0.3, 0.1 + 0.2),
            ("type", 1, True),
            ("length", [1], [1, 2]),
            ("keys", {0: 1}, {"0": 1}),
        ]
    )
    def test_names_the_path_of_a_difference(self, _, first, second):
        assert_same({"a": [first]}, {"a": [first]})
        with pytest.raises(AssertionError, match=r"state\['a'\]\[0\]: "):
            assert_same({"a": [first]}, {"a": [second]})
