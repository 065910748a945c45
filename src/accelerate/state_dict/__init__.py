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
The code behind `Accelerator.get_state_dict` and `Accelerator.load_from_state_dict`.

Start with `pipeline/get.py` and `pipeline/load.py`, which show each call from top to bottom. They ask `objects` what the
state of a model, an optimizer or another target is. That asks `engines` where the data lives, and `transport` moves it.
`geometry` says which part of a tensor is where, `format` what a stored state looks like, and `files` reads and writes it.
To add an engine, see `engines/__init__.py`.

Nothing is imported here, so that `import accelerate` pays only for the names that it exports.
"""
