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
An emulated accelerator, so that the code for GPUs runs on a machine that has none. It stands in for the hardware and for
NCCL. The engines are the real ones.

`device` has its tensors and memory, `stream` its queued copies, and `group` its collectives. Importing any of them
changes torch for good, so only a launched process does, through `install`. `on_accelerator` asks for that.

It cannot show NCCL's own connections, watchdog or coalescing, a second stream or device, CUDA's kernels or generator, or
speed.
"""

import functools
import os


BACKEND = "emu:strict"


def install():
    """Makes the emulated device this process's accelerator."""
    from accelerate import Accelerator, DistributedType, PartialState
    from accelerate.state_dict.transport import staging

    from . import device, group, stream  # noqa: F401

    def prepare_backend(self, cpu, sagemaker_dp, backend):
        return (backend, DistributedType.MULTI_GPU) if backend else (None, DistributedType.NO)

    PartialState._prepare_backend = prepare_backend
    os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"
    staging.DEVICES_WITH_PINNED_MEMORY.add(device.DEVICE.type)
    for name in ("get_state_dict", "load_from_state_dict"):
        setattr(Accelerator, name, stream.watched()(getattr(Accelerator, name)))


@functools.cache
def install_in_deepspeed():
    import deepspeed
    import torch

    from . import stream
    from .device import DEVICE

    def constructor(dtype):
        return staticmethod(functools.partial(torch.tensor, dtype=dtype, device=DEVICE))

    accelerator = deepspeed.get_accelerator()

    class Emulated(type(accelerator)):
        Event = stream.Event
        FloatTensor, ByteTensor = constructor(torch.float32), constructor(torch.uint8)

        def device(self, index=None):
            return DEVICE

        def device_name(self, index=None):
            return str(DEVICE)

        current_device, current_device_name = device, device_name

        def on_accelerator(self, tensor):
            return tensor.device == DEVICE

        def pin_memory(self, tensor, *args, **kwargs):
            return tensor.pin_memory()

        def communication_backend_name(self):
            return BACKEND

    # DeepSpeed's modules already hold this object.
    accelerator.__class__ = Emulated
