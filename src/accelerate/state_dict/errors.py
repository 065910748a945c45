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
"""The errors that a get or a load treats in a way of its own, and how a message names processes."""

from __future__ import annotations

from collections.abc import Sequence


# A message stays short on any number of processes.
_RANKS_SHOWN, _MESSAGES_SHOWN = 16, 4


class StateMismatchError(ValueError):
    """The saved state does not fit its target."""


class ProcessCountError(StateMismatchError):
    """The saved state belongs to another number of processes. `strict=False` skips it."""


class NotReshardableError(NotImplementedError):
    """A process's state cannot be mapped back to whole tensors. The sharded form then saves it as the process has it."""


class ProcessLostError(RuntimeError):
    """A process is absent or has died, so the others cannot even agree on an error."""


class DamagedCheckpointError(ValueError):
    """
    A checkpoint's files are not what was written: bytes have changed, a file is missing or cut short, or the files are
    from different saves. The message names the file. Unlike a state that does not fit the job, or an error of the
    storage, this calls for another save.
    """


class StorageError(OSError):
    """Object storage has failed a request, also after its retries."""


# A load raises these under their own types on every process, since the caller decides by them what to try next.
FILE_ERRORS = (DamagedCheckpointError, StorageError)


def name_processes(ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - _RANKS_SHOWN} more" if len(ranks) > _RANKS_SHOWN else ""
    listed = ", ".join(map(str, ranks[:_RANKS_SHOWN])) + more
    return f"process {listed}" if len(ranks) == 1 else f"processes {listed}"


def by_process(messages: Sequence[str]) -> str:
    """One line for each distinct message, which names the processes that have it. `messages` has one for each rank."""
    ranks: dict[str, list[int]] = {}
    for rank, message in enumerate(messages):
        if message:
            ranks.setdefault(message, []).append(rank)
    lines = [f"On {name_processes(group)}: {message}" for message, group in ranks.items()]
    more = [f"... and {len(lines) - _MESSAGES_SHOWN} more."] if len(lines) > _MESSAGES_SHOWN else []
    return "\n".join(lines[:_MESSAGES_SHOWN] + more)
