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
Runs a function in new processes, with the environment that a launcher would give them.

    results = launch(fn, 2, *args, **kwargs)            # one return value for each process
    outcomes = launch_outcomes(fn, 2, *args, **kwargs)  # for faults: one `Outcome` for each process

`fn` is defined at module level, and it, its arguments and its result are pickled. It usually starts with
`make_accelerator`. The processes see the caller's `os.environ`, and their output is printed when they end.

They are forked from a server that has already imported torch, and with no GPU the engines too, so only the first launch
is slow. That server turns XLA off unless `USE_TORCH_XLA` is set, which lets DDP and FSDP run where torch_xla is installed.
"""

import contextlib
import dataclasses
import faulthandler
import gc
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import pickle
import random
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
import unittest
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from accelerate.utils import is_torch_version, patch_environment

from . import emulated


NUM_GPUS = torch.cuda.device_count()
CAN_EMULATE = not NUM_GPUS and is_torch_version(">=", "2.13")
_EMULATE = "STATE_DICT_TESTS_EMULATE"
# Seconds until a launch counts as hung. The longest take about 50 while two workers share two cores.
TIMEOUT = 240
# Added to each launch's timeout. On GPUs every process imports the engines, starts CUDA and connects NCCL by itself.
_START_SECONDS = 120 if NUM_GPUS else 0


def is_emulated():
    return _EMULATE in os.environ


def seed_generators(rank=0):
    """
    Gives a test that sets no seed the same draws in every run. The seed is none that a test would choose. As after a fork,
    only Python's generator differs between the processes.
    """
    seed = 987_654
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed + rank)


def on_emulated_device(test):
    """The processes that this test or class launches get the emulated accelerator."""
    skip = unittest.skipUnless(CAN_EMULATE, "test requires the emulated device, which needs torch 2.13 and no GPU")
    return skip(mock.patch.dict(os.environ, {_EMULATE: "1"})(test))


def on_accelerator(test):
    """The processes that this test or class launches get GPUs, or the emulated accelerator where there are none."""
    return test if NUM_GPUS else on_emulated_device(test)


@dataclasses.dataclass
class Outcome:
    """How one process ended: it returned `value`, it raised `error`, or it `died` with `exit_code`."""

    value: object = None
    error: BaseException | None = None
    traceback: str = ""
    exit_code: int | None = None
    output: str = ""

    @property
    def died(self):
        return self.exit_code is not None


def launch(fn, num_processes, /, *args, timeout=TIMEOUT, **kwargs):
    """
    Returns what `fn(*args, **kwargs)` returned in each of `num_processes` new processes. `"all"` means one for each
    GPU, from 2 to 8. The test fails as soon as one raises or dies, or after `timeout` seconds.
    """
    return [outcome.value for outcome in _run(fn, num_processes, args, kwargs, timeout, fail_fast=True)]


def launch_outcomes(fn, num_processes, /, *args, timeout=TIMEOUT, until_a_death=False, **kwargs):
    """
    Like `launch`, but lets every process finish and returns an `Outcome` for each. Only a timeout fails the test. A
    process that has returned or raised stays alive until the end, so its exit cannot free a peer that waits for it.
    With `until_a_death`, one death ends the job as it would under torchrun, and unfinished processes have no outcome.
    """
    return _run(fn, num_processes, args, kwargs, timeout, fail_fast=False, until_a_death=until_a_death)


@contextlib.contextmanager
def reserved_port():
    """
    A port for a real launcher, which takes a number and not a socket. While this socket is bound the system gives the port to
    no other test, and since it does not listen, the launcher's store still can.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def _run(fn, num_processes, args, kwargs, timeout, fail_fast, until_a_death=False):
    if num_processes == "all":
        # The standard job's batch must divide evenly, so 5 or 7 GPUs leave one idle.
        num_processes = max(count for count in (2, 3, 4, 6, 8) if count <= max(NUM_GPUS, 2))
    if 2 <= NUM_GPUS < num_processes:
        raise unittest.SkipTest(f"test requires {num_processes} GPUs, and there are {NUM_GPUS}")
    _start_server()
    timeout += _START_SECONDS
    call = pickle.dumps((fn, args, kwargs))

    # As under torchrun, the launcher hosts the store. Keeping the socket open leaves no race for its port.
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    # Older releases of torch take an open socket only without libuv.
    options = {"master_listen_fd": listener.detach(), "use_libuv": is_torch_version(">=", "2.9")}
    store = torch.distributed.TCPStore(host, port, is_master=True, **options)

    workers = []
    with tempfile.TemporaryDirectory() as logs:
        try:
            for rank in range(num_processes):
                workers.append(_Worker(rank, call, _environment(rank, num_processes, store), Path(logs), timeout))
            _wait(workers, timeout, fail_fast, until_a_death)
        finally:
            for worker in workers:
                worker.kill()
            for worker in workers:
                worker.collect_output()
    return [worker.outcome for worker in workers]


def _start_server():
    # A process cannot use CUDA if the one that it was forked from has, and any library may start CUDA as it is imported.
    # torchao does, and transformers imports torchao. So with a GPU the server imports torch alone, not even this package.
    modules = ["torch", "torch._dynamo"] if NUM_GPUS else [f"{__package__}.preload"]
    multiprocessing.set_forkserver_preload(modules)
    # The server does not inherit `sys.path`, where pytest has put this package.
    with patch_environment(pythonpath=os.pathsep.join(sys.path), **_import_environment()):
        multiprocessing.forkserver.ensure_running()


def _import_environment():
    """The variables that libraries read when they are imported."""
    return {
        "OMP_NUM_THREADS": "1",
        "DS_ACCELERATOR": "cuda" if NUM_GPUS else "cpu",
        "USE_TORCH_XLA": os.environ.get("USE_TORCH_XLA", "0"),
        # Makes `torch.cuda.is_available()` safe before a fork.
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    }


def _environment(rank, num_processes, store):
    # The local rank picks the GPU, so processes that share one each pose as a node of their own.
    local_rank, local_size = (0, 1) if NUM_GPUS == 1 else (rank, num_processes)
    return {
        **os.environ,
        **_import_environment(),
        "RANK": str(rank),
        "WORLD_SIZE": str(num_processes),
        "LOCAL_RANK": str(local_rank),
        "LOCAL_WORLD_SIZE": str(local_size),
        "MASTER_ADDR": store.host,
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        # Without a fixed workspace cuBLAS need not give the same bits twice.
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
        # TF32 keeps 10 bits, far too few for `ROUNDING`. cuDNN uses it by default, and Accelerate turns it on to compile.
        "NVIDIA_TF32_OVERRIDE": "0",
    }


def _wait(workers, timeout, fail_fast, until_a_death):
    deadline = time.monotonic() + timeout
    while running := [worker for worker in workers if worker.outcome is None]:
        handles = [handle for worker in running for handle in (worker.pipe, worker.process.sentinel)]
        if not multiprocessing.connection.wait(handles, max(deadline - time.monotonic(), 0)):
            reports = [worker.report() for worker in workers]
            raise AssertionError("\n\n".join([f"Timed out after {timeout} seconds.", *reports]))
        for worker in running:
            worker.poll()
        failed = [worker for worker in running if worker.outcome and (worker.outcome.traceback or worker.outcome.died)]
        for worker in failed:
            if isinstance(worker.outcome.error, unittest.SkipTest):
                raise worker.outcome.error
        if failed and fail_fast:
            raise AssertionError("\n\n".join(worker.report() for worker in failed))
        if until_a_death and any(worker.outcome.died for worker in failed):
            return


class _Worker:
    """The launcher's handle on one process."""

    def __init__(self, rank, call, environment, logs, timeout):
        self.rank = rank
        self.outcome = None
        self.log = logs / f"{rank}.log"
        self.stacks = logs / f"{rank}.stacks"
        self.log.touch()
        self.stacks.touch()
        context = multiprocessing.get_context("forkserver")
        self.pipe, child_pipe = context.Pipe(duplex=False)
        args = (call, environment, child_pipe, self.log, self.stacks, timeout)
        self.process = context.Process(target=_main, args=args)
        self.process.start()
        child_pipe.close()

    def poll(self):
        if self.pipe.poll():
            try:
                self.outcome = pickle.loads(self.pipe.recv_bytes())
            except EOFError:
                self.process.join()
        if self.outcome is None and not self.process.is_alive():
            self.outcome = Outcome(exit_code=self.process.exitcode)

    def report(self):
        if self.outcome is None:
            os.kill(self.process.pid, signal.SIGUSR1)
            time.sleep(0.5)
            return f"Process {self.rank} is still at:\n{self.stacks.read_text()}"
        if self.outcome.died:
            return f"Process {self.rank} died with exit code {self.outcome.exit_code}.\n{self.stacks.read_text()}"
        if self.outcome.traceback:
            return f"Process {self.rank} raised:\n{self.outcome.traceback}"
        return f"Process {self.rank} returned."

    def kill(self):
        self.process.kill()
        # Its group holds what it started, such as dataloader workers.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def collect_output(self):
        self.process.join()
        self.pipe.close()
        output = self.log.read_text(errors="replace")
        if self.outcome is not None:
            self.outcome.output = output
        if output:
            print(f"--- output of process {self.rank} ---\n{output}")


def _main(call, environment, pipe, log, stacks, timeout):
    os.setsid()
    watchdog = threading.Thread(target=_die_with_launcher, daemon=True)
    watchdog.start()
    # The watchdog needs the GIL, which a deadlock may hold. This signal ends the process without it.
    signal.alarm(int(timeout) + 30)
    os.environ.clear()
    os.environ.update(environment)
    # Dataloader workers start as they would in a user's script.
    multiprocessing.set_start_method(None, force=True)
    # A worker must not collect the garbage that it inherits: its finalizers may wait for threads that a fork lacks.
    os.register_at_fork(after_in_child=gc.freeze)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream.fileno())
        stream.reconfigure(line_buffering=True)
    stacks_fd = os.open(stacks, os.O_WRONLY)
    faulthandler.enable(stacks_fd)
    faulthandler.register(signal.SIGUSR1, stacks_fd)
    # A resumed run is compared bit for bit.
    torch.backends.cudnn.deterministic = True
    seed_generators(int(environment["RANK"]))

    # Plain pickle copies tensors. The pipe's own pickler would share memory with a process that is about to end.
    try:
        if is_emulated():
            emulated.install()
        fn, args, kwargs = pickle.loads(call)
        message = pickle.dumps(Outcome(value=fn(*args, **kwargs)))
    except BaseException as error:
        message = pickle.dumps(Outcome(error=_picklable(error), traceback=traceback.format_exc()))
    sys.stdout.flush()
    _save_coverage()
    pipe.send_bytes(message)
    watchdog.join()


def _save_coverage():
    """coverage.py saves at exit, and a launched process is killed once it has answered."""
    if "coverage" in sys.modules and (measurement := sys.modules["coverage"].Coverage.current()):
        measurement.save()


def _die_with_launcher():
    multiprocessing.parent_process().join()
    os.killpg(os.getpid(), signal.SIGKILL)


def _picklable(error):
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
