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
"""Jobs under torch's pipeline stages and `ZeroRedundancyOptimizer`, with their twin in plain torch."""

from collections import OrderedDict

import torch
from torch import nn

from accelerate.utils import gather_object

from ..harness import make_accelerator
from .splitting import Run, adamw, parameter_groups, regression_batch, regression_loss


def perceptron(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4)))
    return Run(model, adamw(parameter_groups(model)), regression_loss)


def zero_redundancy(plain, as_buckets=False):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    accelerator = make_accelerator("ddp")
    model = accelerator.prepare(plain.model)
    options = {key: plain.optimizer.defaults[key] for key in ("lr", "eps", "weight_decay")}
    optimizer = ZeroRedundancyOptimizer(
        parameter_groups(model), type(plain.optimizer), parameters_as_bucket_view=as_buckets, **options
    )
    return Run(model, accelerator.prepare_optimizer(optimizer, device_placement=False), plain.loss, accelerator)


class Stage(Run):
    def __init__(self, plain):
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

        accelerator = make_accelerator("ddp")
        rank, count = accelerator.process_index, accelerator.num_processes
        own = torch.arange(4).tensor_split(count)[rank].tolist()
        model = nn.Sequential(OrderedDict((str(i), plain.model[i]) for i in own))
        model = accelerator.prepare_model(model, evaluation_mode=True)
        super().__init__(model, accelerator.prepare(plain.make_optimizer(parameter_groups(model))), None, accelerator)
        self.schedule = ScheduleGPipe(PipelineStage(model, rank, count, accelerator.device), 4, loss_fn=nn.MSELoss())

    def step(self, index):
        accelerator, losses = self.accelerator, []
        inputs, targets = regression_batch(index, accelerator.device)
        if accelerator.is_last_process:
            self.schedule.step(target=targets, losses=losses)
        else:
            self.schedule.step(*[inputs] * accelerator.is_main_process)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return sum(gather_object([loss.item() for loss in losses])) / 4
