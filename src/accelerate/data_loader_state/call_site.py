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
"""Tells whether a script has left the `for` statement in which it took a batch.

A `break` usually closes the dataloader's iterator, but not if something still refers to that iterator, as the progress
bar in `bar = tqdm(enumerate(dataloader))` does. Only the line that the script has got to shows the `break` then.
"""

import dis
import inspect
from types import CodeType
from typing import NamedTuple


class CallSite(NamedTuple):
    """Where a batch was asked for. It does not hold the frame, which would keep the function's variables alive."""

    frame_id: int
    code: CodeType
    offset: int

    def is_left(self) -> bool:
        """Whether the site is a `for` statement, and its function is now running a line outside that statement."""
        frame = inspect.currentframe()
        while frame is not None and not (id(frame) == self.frame_id and frame.f_code is self.code):
            frame = frame.f_back
        instructions = list(dis.get_instructions(self.code))
        asking = [instruction for instruction in instructions if instruction.offset <= self.offset][-1]
        if frame is None or asking.opname != "FOR_ITER":
            return False
        # The compiler may move an `except` block out of the loop's body. Such a block ends in a jump back to the loop.
        body = {
            instruction.offset
            for instruction in instructions
            if asking.offset <= instruction.offset < asking.argval
            or (instruction.opname == "JUMP_BACKWARD" and instruction.argval == asking.offset)
        }
        lines = [line for start, end, line in self.code.co_lines() if line and not body.isdisjoint(range(start, end))]
        return not min(lines) <= frame.f_lineno <= max(lines)


def find_call_site() -> CallSite | None:
    """From inside an iterator: the place that is asking for a batch, beyond any iterators that stand in between."""
    frame, seen_generator = inspect.currentframe(), False
    while frame is not None:
        is_generator = bool(frame.f_code.co_flags & inspect.CO_GENERATOR)
        if seen_generator and not is_generator and frame.f_code.co_name != "__next__":
            return CallSite(id(frame), frame.f_code, frame.f_lasti)
        frame, seen_generator = frame.f_back, seen_generator or is_generator
    return None
