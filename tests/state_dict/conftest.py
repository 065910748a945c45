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
"""Gives every case a time limit, and reports what the run covers and what it skips."""

import signal
from collections import Counter

import pytest
import torch

from accelerate.state_dict.files import job
from accelerate.utils import is_deepspeed_available

from .harness import CAN_EMULATE, ENGINES, NUM_GPUS, ZERO_ENGINES, seed_generators


# Each launch takes longer to start on GPUs.
TIME_LIMIT = 900 if NUM_GPUS else 300


def pytest_configure(config):
    config.addinivalue_line("markers", f"time_limit(seconds): fail the case after this long instead of {TIME_LIMIT} s")


@pytest.fixture(autouse=True)
def time_limit(request):
    marker = request.node.get_closest_marker("time_limit")
    seconds = marker.args[0] if marker else TIME_LIMIT
    previous = signal.signal(signal.SIGALRM, lambda *_: pytest.fail(f"The case took more than {seconds} seconds."))
    signal.alarm(seconds)
    yield
    signal.alarm(0)
    signal.signal(signal.SIGALRM, previous)


@pytest.fixture(autouse=True)
def new_job(monkeypatch):
    """Whatever ran before it in this worker, a test is a job that has neither saved, resumed nor drawn a number."""
    monkeypatch.setattr(job, "has_progress", False)
    seed_generators()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Cases would compete for the GPUs' memory, so with GPUs `-n auto` runs them one at a time."""
    return 0 if NUM_GPUS else None


def _devices_and_engines():
    if NUM_GPUS > 1:
        devices = f"{NUM_GPUS} GPUs over NCCL"
    elif NUM_GPUS == 1:
        devices = "1 GPU, over NCCL for one process and shared over gloo by several"
    elif CAN_EMULATE:
        devices = "CPU processes over gloo, and an emulated accelerator for the GPU tests"
    else:
        devices = "CPU processes over gloo"
    engines = [engine for engine in ENGINES if engine not in ZERO_ENGINES or is_deepspeed_available()]
    return [f"state_dict devices: {devices} (torch {torch.__version__})", f"state_dict engines: {', '.join(engines)}"]


def pytest_terminal_summary(terminalreporter):
    for line in _devices_and_engines():
        terminalreporter.write_line(line)
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", []))
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"{reason} ({count})", yellow=True)
    if NUM_GPUS < 2:
        needs = "several GPUs" if NUM_GPUS else "a real GPU"
        terminalreporter.write_line(f"Cases that need {needs} were skipped: this machine has {NUM_GPUS}.", yellow=True)
