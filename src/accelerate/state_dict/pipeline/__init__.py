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
What a public call does, in order: `get.py` and `load.py`, and `stream.py` and `export.py` for one model's weights.

Every process runs the same collectives in the same order, or the job would hang. So these modules follow three rules:

- Whatever can fail on one process runs inside `with call.step():`. A step ends in one small all-reduce, which raises
  an error from any process on all of them.
- A branch around a collective depends only on what all processes share: an option, or the outcome of a collective.
- To compare something between processes, a step sets `step.compare`, whose checksum travels in that all-reduce. Only if
  `step.differs` do the processes `call.exchange` the details (`facts.py`). A pure function of everyone's facts
  (`agree.py`, `stages.py`) then comes to the same decision on each process.
"""
