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
"""Each of torch's own samples of its optimizers resumes as it does in plain torch."""

import copy
import importlib.util
import unittest

import torch
from torch import nn

from accelerate.test_utils.testing import slow

from ..harness import FORMS, assert_same, launch, make_accelerator
from ..resuming import from_bytes, to_bytes


def build(info, options, schedulers, dtype, seed):
    torch.manual_seed(seed)
    # Muon takes only matrices.
    shapes = [(3, 2), (2, 2)] if info.name == "Muon" else [(3, 2), (2,), ()]
    model = nn.ParameterList(torch.randn(shape, dtype=dtype) for shape in shapes)
    optimizer = info.optim_cls(list(model), **copy.deepcopy(options))
    return {"model": model, "optimizer": optimizer, **{str(i): make(optimizer) for i, make in enumerate(schedulers)}}


def train(info, model, optimizer, **schedulers):
    def closure():
        optimizer.zero_grad()
        loss = sum((parameter - 1).abs().pow(3).sum() for parameter in model)
        loss.backward()
        for parameter in model if info.only_supports_sparse_grads else ():
            parameter.grad = parameter.grad.to_sparse() if parameter.ndim else None
        return loss.detach()

    for _ in range(3):
        optimizer.step(closure)
        for scheduler in schedulers.values():
            scheduler.step(*[1.0] * isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau))
    return dict(model.state_dict()), [group["lr"] for group in optimizer.param_groups]


def samples():
    # Importing it changes global settings of torch, so only the launched process does.
    from torch.testing._internal.common_optimizers import _get_optim_inputs_including_global_cliquey_kwargs, optim_db

    for info in optim_db:
        for dtype in [torch.float32, *[torch.complex64] * info.supports_complex]:
            skip = ("differentiable", "fused") if dtype.is_complex else ("differentiable",)
            inputs = _get_optim_inputs_including_global_cliquey_kwargs("cpu", dtype, info, skip=skip)
            for i, sample in enumerate(inputs):
                yield info, sample.kwargs, info.scheduler_inputs[i % len(info.scheduler_inputs)], dtype


def resume_all():
    accelerator, count = make_accelerator("single"), 0
    for count, (info, *sample) in enumerate(samples(), 1):
        first = build(info, *sample, seed=0)
        train(info, **first)
        own = to_bytes({key: target.state_dict() for key, target in first.items()})
        files = [own, *(to_bytes(accelerator.get_state_dict(first, form=form)) for form in FORMS)]
        expected = train(info, **first)
        for file in files:
            second = build(info, *sample, seed=1)
            accelerator.load_from_state_dict(from_bytes(file), second)
            assert_same(train(info, **second), expected, path=f"{info.name} with {sample}")
    return count


@unittest.skipUnless(importlib.util.find_spec("expecttest"), "test requires expecttest")
class OptimDbTest(unittest.TestCase):
    @slow
    def test_samples_resume(self):
        assert launch(resume_all, 1)[0] > 100
