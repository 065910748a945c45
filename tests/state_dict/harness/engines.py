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
Builds an `Accelerator` for a named engine, inside a function that `launch` runs.

    make_accelerator("fsdp2", mixed_precision="bf16", compile=True)
    make_accelerator("fsdp1", fsdp={"cpu_offload": True})
    make_accelerator("zero2", deepspeed={"zero_optimization": {"round_robin_gradients": True}})
    make_accelerator("ddp", gradient_accumulation_steps=2)

`fsdp1` has `use_orig_params=True` and `fsdp1_flat` has `False`. `hsdp` is FSDP2 with two replicas, so it shards from 4
processes up. `processes_for(engine)` gives the fewest processes that exercise an engine.

Calling it again in the same process replaces the earlier `Accelerator`, which must not be used afterwards.
"""

import json
import os
import unittest

import torch
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.tensor import DTensor

from accelerate import Accelerator, DistributedType, ParallelismConfig, PartialState
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import (
    DeepSpeedPlugin,
    FullyShardedDataParallelPlugin,
    GradScalerKwargs,
    InitProcessGroupKwargs,
    is_deepspeed_available,
    patch_environment,
)

from . import emulated
from .processes import NUM_GPUS, is_emulated


ZERO_ENGINES = ["zero0", "zero1", "zero2", "zero3"]
_FSDP_OPTIONS = {
    "fsdp1": {"fsdp_version": 1, "use_orig_params": True},
    "fsdp1_flat": {"fsdp_version": 1, "use_orig_params": False},
    "fsdp2": {"fsdp_version": 2, "reshard_after_forward": True},
    "hsdp": {"fsdp_version": 2, "reshard_after_forward": True},
}
ENGINES = ["single", "ddp", *_FSDP_OPTIONS, *ZERO_ENGINES]
FORMS = [
    "full",
    "sharded",
]


def processes_for(engine):
    return {"single": 1, "hsdp": 4}.get(engine, 2)


def make_accelerator(engine, mixed_precision="no", compile=False, fsdp=None, deepspeed=None, **kwargs):
    """
    `fsdp` has arguments for the FSDP plugin and `deepspeed` is merged into the DeepSpeed config; other engines ignore
    them. `kwargs` go to `Accelerator`. An fp16 loss scale starts at 256 and doubles after every 3 good steps, so that
    a short run changes it.
    """
    num_processes = int(os.environ["WORLD_SIZE"])
    configure_process(engine)

    handlers = kwargs["kwargs_handlers"] = list(kwargs.get("kwargs_handlers", []))
    if not any(isinstance(handler, GradScalerKwargs) for handler in handlers):
        handlers.append(GradScalerKwargs(init_scale=256.0, growth_interval=3))
    if compile:
        kwargs["dynamo_backend"] = "aot_eager"
    if engine in _FSDP_OPTIONS:
        options = {"auto_wrap_policy": "transformer_based_wrap", **_FSDP_OPTIONS[engine], **(fsdp or {})}
        kwargs["fsdp_plugin"] = FullyShardedDataParallelPlugin(**options)
    if engine == "hsdp":
        kwargs.setdefault(
            "parallelism_config", ParallelismConfig(dp_replicate_size=2, dp_shard_size=num_processes // 2)
        )
    if engine in ZERO_ENGINES and "deepspeed_plugins" not in kwargs:
        config = _merge(_deepspeed_config(int(engine[-1]), mixed_precision), deepspeed or {})
        kwargs["deepspeed_plugin"] = DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False)

    accelerator = Accelerator(mixed_precision=mixed_precision, **kwargs)
    assert accelerator.num_processes == num_processes

    if mixed_precision == "fp16" and not NUM_GPUS and engine not in ZERO_ENGINES:
        # Accelerate turns fp16 off on a CPU, where torch can run it.
        scaler_class = ShardedGradScaler if engine.startswith("fsdp1") else torch.amp.GradScaler
        accelerator.scaler = scaler_class(accelerator.device.type, **accelerator.scaler_handler.to_kwargs())
        accelerator.native_amp = True
    return accelerator


def configure_process(engine):
    """
    The part of `make_accelerator` that picks the device and joins the process group. Call it directly before code that
    builds its own `Accelerator`, which then only needs the engine's plugin or environment variables.
    """
    if engine not in ENGINES:
        raise ValueError(f"Unknown engine {engine!r}: choose from {ENGINES}.")
    if engine in ("fsdp2", "hsdp") and not NUM_GPUS and not hasattr(torch.cpu.Stream, "record_event"):
        raise unittest.SkipTest("test requires a GPU, or a torch whose FSDP2 runs on a CPU")
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    for name in ("ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED", "ACCELERATE_TORCH_DEVICE"):
        os.environ.pop(name, None)
    num_processes = int(os.environ["WORLD_SIZE"])
    backend = "nccl" if num_processes <= NUM_GPUS else "gloo"
    if is_emulated():
        backend, os.environ["ACCELERATE_TORCH_DEVICE"] = emulated.BACKEND, "emu:0"

    if engine == "single":
        assert num_processes == 1, "The engine 'single' runs on one process."
        with patch_environment(local_rank=-1):
            PartialState(cpu=not (NUM_GPUS or is_emulated()))
    elif engine in ZERO_ENGINES:
        _configure_deepspeed()
        PartialState(**InitProcessGroupKwargs(backend=backend).to_kwargs())
    elif NUM_GPUS or is_emulated():
        PartialState(backend=backend)
    elif engine == "ddp":
        PartialState(cpu=True, backend=backend)
    else:
        # Accelerate ignores an FSDP plugin on CPU processes, although FSDP itself runs there.
        os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
        PartialState(cpu=True, backend=backend).distributed_type = DistributedType.MULTI_GPU


def launcher_environment(engine, folder):
    """The variables through which `accelerate launch` would select `engine`."""
    if engine.startswith("fsdp"):
        return {
            "ACCELERATE_USE_FSDP": "true",
            "FSDP_VERSION": "2" if engine == "fsdp2" else "1",
            "FSDP_USE_ORIG_PARAMS": str(engine == "fsdp1"),
            "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP",
        }
    if engine.startswith("zero"):
        zero = {"stage": int(engine[-1]), "reduce_bucket_size": 100_000, "allgather_bucket_size": 100_000}
        config = folder / "deepspeed.json"
        config.write_text(json.dumps({"train_micro_batch_size_per_gpu": "auto", "zero_optimization": zero}))
        return {"ACCELERATE_DEEPSPEED_CONFIG_FILE": str(config)}
    return {}


def _configure_deepspeed():
    if not is_deepspeed_available():
        raise unittest.SkipTest("test requires DeepSpeed")
    import deepspeed

    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    if not NUM_GPUS:
        # This op takes minutes to compile, and gloo does the same work.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        # DeepSpeed refuses fp16 on CPUs that lack fast kernels for it. The slow ones will do.
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
        deepspeed.get_accelerator().supported_dtypes = lambda: [torch.float32, torch.bfloat16, torch.float16]
    if is_emulated():
        emulated.install_in_deepspeed()


def _deepspeed_config(stage, mixed_precision):
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": "auto",
        # Plain torch does not clip.
        "gradient_clipping": 0.0,
        "bf16": {"enabled": mixed_precision == "bf16"},
        "fp16": {"enabled": mixed_precision == "fp16", "initial_scale_power": 8, "loss_scale_window": 3},
        "zero_optimization": {
            "stage": stage,
            # The default buckets take gigabytes.
            "reduce_bucket_size": 10_000,
            "allgather_bucket_size": 10_000,
            "stage3_prefetch_bucket_size": 10_000,
            # ZeRO-3 keeps the standard model's vectors gathered, and releases its matrices.
            "stage3_param_persistence_threshold": 20,
        },
    }


def _merge(base, overrides):
    merged = dict(base)
    for key, value in overrides.items():
        merged[key] = _merge(base.get(key, {}), value) if isinstance(value, dict) else value
    return merged


def assert_sharded(engine, model):
    """Asserts that the prepared `model` is split as `engine` promises, so that no test silently runs on DDP."""
    num_processes = PartialState().num_processes
    if engine in ("fsdp2", "hsdp"):
        num_shards = num_processes // 2 if engine == "hsdp" else num_processes
        for name, param in model.named_parameters():
            assert isinstance(param, DTensor), f"{name} is not a DTensor"
            assert len(param.to_local()) <= -(-len(param) // num_shards), f"{name} is not sharded"
    elif engine in ("fsdp1", "fsdp1_flat"):
        flats = [unit._flat_param for unit in FullyShardedDataParallel.fsdp_modules(model) if unit._has_params]
        assert flats, "The model has no FSDP unit"
        for flat in flats:
            assert flat.numel() == -(-flat._unpadded_unsharded_size.numel() // num_processes), "A unit is not sharded"
    elif engine == "zero3":
        for name, param in model.named_parameters():
            assert param.ds_tensor.numel() == -(-param.ds_numel // num_processes), f"{name} is not sharded"
    elif engine in ("zero1", "zero2"):
        held = sum(param.numel() for group in model.optimizer.param_groups for param in group["params"])
        trained = sum(param.numel() for param in model.parameters() if param.requires_grad)
        assert held < trained or num_processes == 1, "The optimizer is not sharded"
    else:
        raise AssertionError(f"{engine} shards nothing")
