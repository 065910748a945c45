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
"""What FSDP1 needs beyond torch's own functions."""


# splice above: def _get_model_state_dict(
def fsdp1_full_state_dict_type(model, device: torch.device, rank0_only: bool):
    """Returns a context in which the state dicts of an FSDP1 `model` and of its optimizers hold whole tensors."""
    from torch.distributed.fsdp import FullOptimStateDictConfig, FullStateDictConfig, StateDictType

    # FSDP1 counts on offloading to make a copy, so on the CPU it would return views of memory that it then reuses.
    options = {"offload_to_cpu": device.type != "cpu", "rank0_only": rank0_only}
    return model.state_dict_type(
        model, StateDictType.FULL_STATE_DICT, FullStateDictConfig(**options), FullOptimStateDictConfig(**options)
    )


def fsdp1_original_shapes(model) -> dict[torch.Tensor, dict[str, torch.Size]]:
    """
    Maps each tensor of an FSDP1 `model` that an optimizer can step to the names and unsharded shapes of the parameters
    in it. There are several in a flat parameter, which is what optimizers step without `use_orig_params`.
    """
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

    shapes = {param: {name: param.shape} for name, param in model.named_parameters()}
    for prefix, module in model.named_modules():
        if isinstance(module, FSDP) and (flat := module._flat_param) is not None:
            names = [f"{prefix}.{name}" if prefix else name for name in flat._fqns]
            shapes[flat] = dict(zip(names, flat._shapes))
            for param, name, shape in zip(flat._params or (), names, flat._shapes):
                shapes[param] = {name: shape}
    return shapes
