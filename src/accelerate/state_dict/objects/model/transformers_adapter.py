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
"""Where a model of transformers records which of its weights are tied, as of transformers 5.27.1."""

from __future__ import annotations

from typing import Any

from ..names import without_peft_layers


def forget_tie(module: Any, name: str) -> None:
    """If `module` is such a model, keep its `tie_weights` from tying `name` again. `prepare` may call that under FSDP2."""
    if "all_tied_weights_keys" not in vars(module):
        return
    name = without_peft_layers(name)
    module.all_tied_weights_keys.pop(name, None)
    if name in (ties := module.get_expanded_tied_weights_keys()):
        module._tied_weights_keys = {target: source for target, source in ties.items() if target != name}
