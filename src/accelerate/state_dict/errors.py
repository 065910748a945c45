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
"""The errors that the pipelines tell apart."""


class StateMismatchError(ValueError):
    """The saved state does not fit its target."""


class ProcessCountError(StateMismatchError):
    """The saved state belongs to another number of processes. `strict=False` skips it."""


class NotReshardableError(NotImplementedError):
    """The place of a process's state in the whole is not known."""


class DifferentCallsError(ValueError):
    """The processes passed different targets or options."""


class ProcessLostError(RuntimeError):
    """A process is absent or has died, so the others cannot even agree on an error."""


def name_processes(ranks: list[int]) -> str:
    listed = ", ".join(map(str, ranks[:16])) + (f" and {len(ranks) - 16} more" if len(ranks) > 16 else "")
    return f"process {listed}" if len(ranks) == 1 else f"processes {listed}"
