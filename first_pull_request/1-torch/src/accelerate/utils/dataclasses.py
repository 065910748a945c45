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
"""The types that users pass and get back."""


# splice at the end
@dataclass(frozen=True)
class RNGState:
    """Stands for the random generators of Python, NumPy, torch and the device in [`~Accelerator.get_state_dict`]."""


@dataclass
class LoadResult:
    """
    What [`~Accelerator.load_from_state_dict`] returns. Keys are paths into the state, such as `"model/head.weight"`.

    Args:
        missing_keys (`list[str]`): What the objects have and the state lacks.
        unexpected_keys (`list[str]`): What the state has and the objects lack.
        skipped_keys (`list[str]`): What cannot be carried over to this run, such as other processes' random states.
        values (`dict`): The saved bools, numbers and strings.
    """

    missing_keys: list[str] = field(default_factory=list)
    unexpected_keys: list[str] = field(default_factory=list)
    skipped_keys: list[str] = field(default_factory=list)
    values: dict = field(default_factory=dict)
