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
"""The two public methods. `checkpointing.py` does their work."""

# splice instead of: from .checkpointing import load_accelerator_state
from .checkpointing import (
    ALL,
    get_accelerator_state_dict,
    load_accelerator_state,
    load_accelerator_state_dict,
    load_custom_state,
    save_accelerator_state,
    save_custom_state,
)

# splice nothing
from .utils import (
    # splice below: KwargsHandler,
    LoadResult,
    # splice nothing
)


class Accelerator:
    # splice instead of: def get_state_dict(
    def get_state_dict(self, obj=ALL, unwrap=True, *, model=ALL):
        # splice nothing
        """
        # splice above: Args:
        Given anything other than one model, returns a copy of its state on the CPU, for
        [`~Accelerator.load_from_state_dict`]. That copy has whole tensors under the names of the unwrapped model,
        however they are sharded. All processes must make the call, and all but the main one get `{}`.
        # splice below: Args:
            obj (*optional*):
                A model, an optimizer, a scheduler, a `GradScaler`, [`~utils.RNGState`], any object with `state_dict`
                and `load_state_dict` methods, or a dict of these, which may also hold bools, numbers and strings.
                A `None` is left out. Defaults to all of these that were prepared or registered, and the random states.
        # splice instead of: model (`torch.nn.Module`):
            model (`torch.nn.Module`, *optional*):
        # splice instead of: A PyTorch model sent through
                Another name for `obj` when that is one model. `unwrap=False` is only meant for one model too.
        # splice below: `dict`: The state dictionary of the model
            For anything else, its copy on the main process and `{}` on the others.
        # splice below: >>> state_dict = accelerator.get_state_dict(net)

        >>> optimizer = accelerator.prepare(torch.optim.AdamW(net.parameters()))
        >>> state = accelerator.get_state_dict({"net": net, "optimizer": optimizer, "epoch": 3})
        # splice nothing
        """
        # splice below: """
        if obj is not ALL and model is not ALL:
            raise TypeError("`get_state_dict` takes `obj` or `model`, not both.")
        if model is ALL and (obj is ALL or unwrap and not isinstance(obj, torch.nn.Module)):
            return get_accelerator_state_dict(self, obj)
        model = obj if model is ALL else model

    # splice above: def register_for_checkpointing(
    def load_from_state_dict(
        self, state_dict, into=ALL, *, strict: bool = True, map_location: str | None = None
    ) -> LoadResult:
        """
        Loads a state from [`~Accelerator.get_state_dict`], which may have been taken with another distributed setup.
        The names and shapes of parameters are checked before anything is changed. A custom object's state is left to
        its own `load_state_dict`. All processes must make the call, after [`Accelerator.prepare`].

        Args:
            state_dict (`dict`):
                The state. Only the main process's is read, so the others can pass `None`.
            into (*optional*):
                What to load, as passed to [`~Accelerator.get_state_dict`] and with the same default. If it is a dict,
                the entries of `state_dict` that it does not name are left alone.
            strict (`bool`, *optional*, defaults to `True`):
                Whether missing and unexpected keys are an error. A weight of the wrong shape always is.
            map_location (`str`, *optional*):
                `"cpu"` or `"on_device"`. Each tensor goes to the device of the one that it replaces, and this says
                where the new tensors of a custom object go. Defaults to `"on_device"` with several processes.

        Returns:
            [`~utils.LoadResult`]: The keys that were not loaded, and the saved bools, numbers and strings.
        """
        return load_accelerator_state_dict(self, state_dict, into, strict, map_location)
