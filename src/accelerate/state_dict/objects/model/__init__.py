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
A model's state: `{name: tensor}`, under the names that the model has without any wrapper.

    target      `ModelTarget`, which a get and a load call.
    live        The model as this process holds it.
    weights     One class for each kind of live tensor: plain, tensor subclass, bitsandbytes.
    quantized   The scales that belong to the weights of bitsandbytes.
    plan        Checks a saved state against the model, and decides how each entry is written.
    hooks       Runs the model's own `load_state_dict` with its load hooks.
    dry_run     Tries those hooks, and undoes what they did.
    guard       Stops a hook from using a tensor that does not have its values.
    local       A model that is not reshardable, of which each process keeps its own pieces.
"""

from .target import ModelTarget


__all__ = ["ModelTarget"]
