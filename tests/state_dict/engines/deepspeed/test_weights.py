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
"""What users do with DeepSpeed beyond resuming everything at once."""

import copy
import tempfile
import unittest
import warnings

import pytest
import torch
from parameterized import parameterized
from torch import nn

from accelerate.utils import DeepSpeedPlugin, RNGState, set_seed

from ...harness import (
    ROUNDING,
    HostPeak,
    Job,
    Model,
    PlainJob,
    assert_same,
    global_batch,
    launch,
    make_accelerator,
    require_deepspeed,
    require_peak_memory,
    require_peft,
    require_transformers,
)
from .test_resume import (
    ALL_SETUPS,
    BUILD_SECONDS,
    OFFLOAD,
    ONE_OF_EACH_WRAPPER,
    SETUPS,
    ZERO3,
    ZERO12,
    Setup,
    assert_matches,
    evaluate,
    model_and_optimizer,
    through_file,
)


pytestmark = pytest.mark.time_limit(BUILD_SECONDS + 300)

GATHER_ON_SAVE = {"stage3_gather_16bit_weights_on_model_save": True}


def visible_weights(model):
    """The weights that `model` computes with, gathered by DeepSpeed itself."""
    import deepspeed

    module = getattr(model, "module", model)
    with deepspeed.zero.GatheredParameters(list(module.parameters())):
        return {name: tensor.cpu().clone() for name, tensor in module.state_dict().items()}


def seeded_model(seed):
    torch.manual_seed(seed)
    return Model()


def plain_loss(model):
    with torch.no_grad():
        return copy.deepcopy(model).eval()(global_batch(0)).item()


def loss_of(model, accelerator):
    model.eval()
    with torch.no_grad():
        return model(global_batch(0).to(accelerator.device)).item()


def offloaded_adam(setup, checkpoint=None):
    job = setup.job(dropout=0)
    if checkpoint is None:
        job.train(3)
        return through_file({"epoch": 3, "optimizer": job.accelerator.get_state_dict(job.optimizer)})
    job.accelerator.load_from_state_dict(checkpoint["optimizer"], job.optimizer)
    return job.accelerator.get_state_dict(job.optimizer), job.train(1), job.accelerator.get_state_dict(job.optimizer)


def language_model(seed):
    from transformers import GPT2Config, GPT2LMHeadModel

    set_seed(seed)
    config = GPT2Config(vocab_size=11, n_positions=8, n_embd=6, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    return GPT2LMHeadModel(config)


def train_language_model(accelerator, model, scheduler, steps):
    model.train()
    losses = []
    for step in steps:
        tokens = global_batch(step).tensor_split(2)[accelerator.process_index].to(accelerator.device)
        loss = model(tokens, labels=tokens).loss
        accelerator.backward(loss)
        scheduler.step()
        losses.append(loss.item())
    return losses


def prepare_language_model(accelerator, model):
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=0.01)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3))
    rest = {"optimizer": optimizer, "scheduler": scheduler, "scaler": accelerator.scaler, "rng": RNGState()}
    return model, {**rest, "epoch": 0, "step": 0}


def save_pretrained(engine, directory):
    accelerator = make_accelerator(engine, "fp16", deepspeed={"zero_optimization": GATHER_ON_SAVE})
    model, rest = prepare_language_model(accelerator, language_model(0))
    train_language_model(accelerator, model, rest["scheduler"], range(4))
    weights = accelerator.get_state_dict(model)
    state = accelerator.get_state_dict({**rest, "epoch": 1, "step": 4})
    if accelerator.is_main_process:
        accelerator.unwrap_model(model).save_pretrained(directory, state_dict=weights)
        torch.save(state, f"{directory}/rest.pt")
    losses = train_language_model(accelerator, model, rest["scheduler"], range(4, 9))
    return losses, accelerator.get_state_dict(model, form="full")


def resume_pretrained(engine, directory, order):
    from safetensors.torch import load_file

    accelerator = make_accelerator(engine, "fp16")
    model = language_model(1)
    if order != "model, optimizer":
        model = type(model).from_pretrained(directory)
    model, rest = prepare_language_model(accelerator, model)
    weights = {name: tensor.half() for name, tensor in load_file(f"{directory}/model.safetensors").items()}
    for part in order.split(", "):
        if part == "model":
            accelerator.load_from_state_dict(weights, model)
        elif part == "optimizer":
            result = accelerator.load_from_state_dict(torch.load(f"{directory}/rest.pt", weights_only=True), rest)
            assert result.values == {"epoch": 1, "step": 4} and not result.skipped_keys
    losses = train_language_model(accelerator, model, rest["scheduler"], range(4, 9))
    return losses, accelerator.get_state_dict(model, form="full")


def load_before_prepare():
    accelerator = make_accelerator("zero2", "fp16")
    plain = PlainJob()
    plain.train(1)
    fresh = PlainJob()
    with pytest.raises(ValueError, match="Call `accelerator.prepare` first"):
        accelerator.load_from_state_dict(plain.optimizer_state(), fresh.optimizer)
    assert not fresh.optimizer.state


@require_deepspeed
class UsersTest(unittest.TestCase):
    def test_offloaded_adam_as_the_only_target(self):
        setup = Setup("zero2", "no", ZERO12, OFFLOAD, optimizer="adam", op="CPUAdam")
        checkpoints = setup.launch(offloaded_adam)
        plain = PlainJob(optimizer="adam")
        plain.train(3)
        assert_matches(({}, checkpoints[0]["optimizer"]), ({}, plain.optimizer_state()), **ROUNDING)

        loaded, _, stepped = setup.launch(offloaded_adam, checkpoints[0])[0]
        assert_same(loaded, checkpoints[0]["optimizer"])
        fresh = PlainJob(optimizer="adam")
        fresh.optimizer.load_state_dict(plain.optimizer.state_dict())
        fresh.train(1)
        assert_same(stepped["state"], fresh.optimizer_state()["state"], **ROUNDING)

    @parameterized.expand(["zero2", "zero3"])
    @require_transformers
    def test_fp16_with_save_pretrained_and_a_file_of_ones_own(self, engine):
        with tempfile.TemporaryDirectory() as directory:
            expected = launch(save_pretrained, 2, engine, directory)
            for order in ("from_pretrained, optimizer", "model, optimizer", "from_pretrained, optimizer, model"):
                assert_same(launch(resume_pretrained, 2, engine, directory, order), expected, path=order)

    def test_loading_before_prepare_says_to_prepare_first(self):
        launch(load_before_prepare, 2)


def load_weights_alone(setup):
    job = setup.job(dropout=0)
    job.train(2)
    weights = seeded_model(5).state_dict()
    if setup.wrapper == ZERO12:
        # As after swapping in an average for evaluation, which cuts the parameters off from the flat buffer.
        for parameter in job.model.parameters():
            parameter.data = parameter.data.clone()
    job.accelerator.load_from_state_dict(weights, job.model)
    for group in job.optimizer.param_groups:
        group["lr"] = 0.0
    for _ in range(2):
        visible = visible_weights(job.model)
        for name, _ in job.model.module.named_parameters():
            assert_same(visible[name], weights[name].to(visible[name].dtype), path=name)
        # A step would bring the old weights back, had their masters not been loaded.
        job.train(1)


def load_optimizer_alone(setup):
    job = setup.job()
    job.train(2)
    state = job.accelerator.get_state_dict(job.optimizer)
    job.train(2)
    before = visible_weights(job.model), job.accelerator.get_state_dict(job.model, form="full")
    with pytest.warns(UserWarning, match="load the model first"):
        result = job.accelerator.load_from_state_dict(state, job.optimizer)
    assert result.skipped_keys
    assert_same((visible_weights(job.model), job.accelerator.get_state_dict(job.model, form="full")), before)


def load_rounded_weights_after_a_step(setup):
    job = setup.job()
    job.train(2)
    accelerator = job.accelerator
    accelerator.load_from_state_dict(accelerator.get_state_dict(job.optimizer), job.optimizer)
    job.train(1)
    weights = visible_weights(job.model)
    accelerator.load_from_state_dict(weights, job.model)
    masters = accelerator.get_state_dict(job.model, all_processes=True)
    assert_same(masters["embed.weight"], weights["embed.weight"].float())


def load_existing_call(setup):
    job = setup.job()
    job.train(2)
    weights, expected = job.accelerator.get_state_dict(job.model), visible_weights(job.model)
    if job.accelerator.is_main_process:
        assert_same(weights, expected)
    else:
        assert (weights is None) == (setup.engine == "zero3")
    job = setup.job(seed=1)
    job.accelerator.load_from_state_dict(weights, job.model)
    assert_same(visible_weights(job.model), expected)


def load_submodule(setup):
    job = setup.job(dropout=0)
    job.train(2)
    evaluate(job)
    expected = Model()
    expected.load_state_dict(visible_weights(job.model))
    expected.blocks[1] = seeded_model(5).blocks[1]
    job.accelerator.load_from_state_dict(expected.blocks[1].state_dict(), job.model.module.blocks[1])
    assert_same(loss_of(job.model, job.accelerator), plain_loss(expected), **ROUNDING)
    unwrapped = job.accelerator.unwrap_model(job.model)
    assert_same(job.accelerator.get_state_dict(unwrapped, all_processes=True), expected.state_dict())


def load_while_gathered():
    import deepspeed

    job = SETUPS["zero3_sub_groups"].job()
    job.train(1)
    weights = seeded_model(5).state_dict()
    with deepspeed.zero.GatheredParameters(list(job.model.parameters()), modifier_rank=0):
        job.accelerator.load_from_state_dict(weights, job.model)
        assert_same(job.model.module.state_dict(), weights)
    assert_same(visible_weights(job.model), weights)


def read_persistent_parameter():
    job = SETUPS["zero3_sub_groups"].job()
    job.train(1)
    model = seeded_model(5)
    job.accelerator.load_from_state_dict(model.state_dict(), job.model)
    assert_same(job.model.module.head.bias.data, model.head.bias.data)
    assert job.model.module.embed.weight.numel() == 0


def transpose_on_save(module, state, prefix, _):
    state[f"{prefix}transposed"] = state.pop(f"{prefix}weight").detach().T.clone(memory_format=torch.contiguous_format)


def transpose_on_load(module, state, prefix, *_):
    state[f"{prefix}weight"] = state.pop(f"{prefix}transposed").T


def with_hooks(model):
    model.blocks[0].mlp[0].register_state_dict_post_hook(transpose_on_save)
    model.blocks[0].mlp[0].register_load_state_dict_pre_hook(transpose_on_load)
    return model


def load_through_converting_hooks():
    job = SETUPS["zero2"].job()
    job.train(1)
    with_hooks(job.model.module)
    weights = with_hooks(seeded_model(5)).state_dict()
    job.accelerator.load_from_state_dict(weights, job.model)
    assert_same(job.accelerator.get_state_dict(job.model, all_processes=True), weights)


def cast_in_a_hook():
    job = SETUPS["zero3"].job()
    layer, seen = job.model.module.blocks[0].mlp[0], []

    def hook(module, *_):
        seen.append(module.weight.dtype)
        module.half()

    layer.register_state_dict_pre_hook(hook)
    for _ in range(2):
        job.accelerator.get_state_dict(job.model, form="full")
    assert seen == [layer.weight.dtype] * 2 == [torch.float32] * 2


def load_other_weights(setup):
    job = setup.job(dropout=0)
    job.train(1)
    evaluate(job)
    model = seeded_model(5)
    job.accelerator.load_from_state_dict(model.state_dict(), job.model)
    for _ in range(2):
        assert_same(loss_of(job.model, job.accelerator), plain_loss(model), **ROUNDING)


def load_large_weight(engine):
    accelerator = make_accelerator(engine)
    model = nn.Embedding.from_pretrained(torch.zeros(6001, 7001), freeze=False)
    model, _ = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    weight = torch.arange(6001.0)[:, None] * torch.arange(7001.0)
    on_gpu = accelerator.device.type == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    peak = HostPeak()
    accelerator.load_from_state_dict({"weight": weight} if accelerator.is_main_process else None, model)
    rise = torch.cuda.max_memory_allocated() - before if on_gpu else peak.rise()
    assert rise < 128 * 2**20 < weight.nbytes
    assert torch.equal(visible_weights(model)["weight"], weight)


@require_deepspeed
class WeightsTest(unittest.TestCase):
    @parameterized.expand([*ONE_OF_EACH_WRAPPER[1:], "zero2", "zero3_offload"])
    def test_weights_loaded_alone_outlast_a_step(self, name):
        SETUPS[name].launch(load_weights_alone)

    @parameterized.expand(["zero0_bf16", "zero2_bf16", "zero3_bf16"])
    def test_an_optimizer_never_changes_the_weights(self, name):
        SETUPS[name].launch(load_optimizer_alone)

    def test_loaded_masters_are_kept_only_until_the_next_step(self):
        SETUPS["zero2_bf16"].launch(load_rounded_weights_after_a_step)

    @parameterized.expand([("zero2", ZERO12), ("zero3", ZERO3)])
    def test_the_existing_call_gives_16_bit_weights_that_load(self, engine, wrapper):
        Setup(engine, "bf16", wrapper, GATHER_ON_SAVE).launch(load_existing_call)

    @parameterized.expand(["zero2", "zero3"])
    def test_a_submodule_loads(self, name):
        SETUPS[name].launch(load_submodule)

    @parameterized.expand(["zero2", "zero3"])
    @require_peak_memory
    def test_a_large_weight_loads_without_a_second_copy(self, engine):
        launch(load_large_weight, 2, engine)

    def test_an_open_gathered_block_does_not_undo_a_load(self):
        launch(load_while_gathered, 2)

    def test_persistent_parameters_are_gathered_again(self):
        launch(read_persistent_parameter, 2)

    def test_hpz_copies_of_frozen_and_trained_weights_are_dropped(self):
        SETUPS["zero3_hpz"].launch(load_other_weights)

    def test_a_weight_that_hooks_convert_reaches_its_master(self):
        launch(load_through_converting_hooks, 2)

    def test_what_a_hook_does_to_a_stand_in_ends_with_the_call(self):
        launch(cast_in_a_hook, 2)


def use_original_optimizer(setup):
    originals = []

    def remember(groups):
        originals.append(torch.optim.AdamW(groups))
        return originals[0]

    job = Job(make_accelerator(setup.engine, deepspeed={"zero_optimization": setup.zero}), optimizer=remember)
    job.train(2)
    accelerator = job.accelerator
    expected = accelerator.get_state_dict(job.optimizer, all_processes=True)
    for optimizer in (originals[0], job.model.optimizer):
        assert_same(accelerator.get_state_dict(optimizer, all_processes=True), expected)
        job.train(1)
        accelerator.load_from_state_dict(expected, optimizer)
        assert_same(accelerator.get_state_dict(job.optimizer, all_processes=True), expected)


def run_optimizer_hooks(setup):
    job = setup.job()
    job.train(1)
    inner, seen = job.model.optimizer.optimizer, []
    inner.register_state_dict_post_hook(lambda _, state: {**state, "note": "saved"})
    inner.register_load_state_dict_pre_hook(lambda _, state: seen.append(state.pop("note")))
    inner.register_load_state_dict_post_hook(lambda _: seen.append("loaded"))
    job.accelerator.load_from_state_dict(job.accelerator.get_state_dict(job.optimizer), job.optimizer)
    assert seen == ["saved", "loaded"]


def read_with_deepspeeds_getter(setup):
    from deepspeed.utils import safe_get_full_optimizer_state

    plain = PlainJob()
    plain.train(2)
    job = setup.job(seed=1)
    job.accelerator.load_from_state_dict(plain.optimizer_state(), job.optimizer)
    for name, parameter in job.model.module.named_parameters():
        if parameter.requires_grad:
            expected = plain.optimizer_state()["state"][name]["exp_avg"]
            assert_same(safe_get_full_optimizer_state(parameter, "exp_avg"), expected, path=name)


def continue_from_plain_torch(setup):
    plain = setup.plain_job()
    plain.train(2)
    job = setup.job(seed=1, dropout=0)
    state = {
        "model": plain.model_state(),
        "optimizer": plain.optimizer_state(),
        "scheduler": plain.scheduler.state_dict(),
        "progress": {"batches": 2},
    }
    job.accelerator.load_from_state_dict(state, {key: job.targets[key] for key in state})
    assert_same(job.train(3), plain.train(3), **ROUNDING)
    assert_matches(model_and_optimizer(job), (plain.model_state(), plain.optimizer_state()), **ROUNDING)


def load_fp32_slots_for_bf16_masters(setup):
    job = setup.job()
    job.train(2)
    state = job.accelerator.get_state_dict(job.optimizer, all_processes=True)
    assert state["state"]["head.bias"]["exp_avg"].dtype == torch.float32
    job = setup.job(seed=1)
    job.accelerator.load_from_state_dict(state, job.optimizer)
    assert_same(job.accelerator.get_state_dict(job.optimizer, all_processes=True), state)


def load_without_hidden_scheduler(setup):
    job = setup.job()
    job.train(1)
    state = job.accelerator.get_state_dict(job.optimizer, all_processes=True)
    extras = state["_accelerate"]["deepspeed"]
    assert extras["lr_scheduler"] == {"class": "WarmupLR", "state": {"last_batch_iteration": 0}}
    extras["lr_scheduler"]["class"] = "OneCycle"
    with pytest.raises(ValueError, match="had the scheduler `OneCycle`"):
        job.accelerator.load_from_state_dict(state, job.optimizer)
    del extras["lr_scheduler"]
    with pytest.warns(UserWarning, match="no position for the `WarmupLR`"):
        job.accelerator.load_from_state_dict(state, job.optimizer)


def scheduler_ticks(setup, state=None):
    job = setup.job()
    if state is None:
        return job.accelerator.get_state_dict({"scheduler": job.scheduler})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        job.accelerator.load_from_state_dict(state, {"scheduler": job.scheduler})


@require_deepspeed
class OptimizerTest(unittest.TestCase):
    @parameterized.expand([("zero2", {}), ("zero3", {}), ("zero2", OFFLOAD)])
    def test_the_users_original_stands_for_the_prepared_one(self, engine, zero):
        Setup(engine, "no", "", zero, op="CPUAdam" if zero else None).launch(use_original_optimizer)

    @parameterized.expand(["zero0_bf16", "zero2", "zero3_sub_groups"])
    def test_hooks_run(self, name):
        SETUPS[name].launch(run_optimizer_hooks)

    @parameterized.expand(["zero2", "zero1_fp32_gradients", "zero3_sub_groups"])
    def test_deepspeeds_own_getter_sees_a_load(self, name):
        SETUPS[name].launch(read_with_deepspeeds_getter)

    def test_deepspeeds_own_optimizers_continue_a_plain_run(self):
        SETUPS["zero0_fused"].launch(continue_from_plain_torch)
        Setup("zero2", "no", ZERO12, OFFLOAD, op="CPUAdam").launch(continue_from_plain_torch)

    def test_cpu_adam_keeps_fp32_slots_for_bf16_masters(self):
        config = {"bf16": {"bf16_master_weights_and_grads": True}}
        Setup("zero2", "bf16", ZERO12, OFFLOAD, config, op="CPUAdam").launch(load_fp32_slots_for_bf16_masters)

    def test_a_scheduler_that_only_the_engine_has_is_not_lost_silently(self):
        ALL_SETUPS["zero2_hidden_scheduler"].launch(load_without_hidden_scheduler)

    def test_the_engines_scheduler_keeps_its_pace_on_another_process_count(self):
        setup = ALL_SETUPS["zero2_from_config"]
        launch(scheduler_ticks, 1, setup, setup.launch(scheduler_ticks)[0])


def plugin(stage, **zero):
    zero = {"stage": stage, "reduce_bucket_size": 10_000, "stage3_param_persistence_threshold": 20, **zero}
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0.0, "zero_optimization": zero}
    return DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False)


def job_with_reference(seed, **zero):
    accelerator = make_accelerator("zero2", deepspeed_plugins={"trained": plugin(2), "reference": plugin(3, **zero)})
    job = Job(accelerator, seed, dropout=0)
    accelerator.state.select_deepspeed_plugin("reference")
    reference = accelerator.prepare(seeded_model(seed + 10).requires_grad_(False))
    accelerator.state.select_deepspeed_plugin("trained")
    assert type(reference.optimizer).__name__ == "DeepSpeedZeRoOffload"
    return job, reference


def overwrite_reference(zero):
    job, reference = job_with_reference(0, **zero)
    accelerator, plain = job.accelerator, PlainJob()
    assert_same(accelerator.get_state_dict(reference, all_processes=True), seeded_model(10).state_dict())
    for weights_of in (lambda model: accelerator.get_state_dict(model, form="full"), nn.Module.state_dict):
        job.train(2), plain.train(2)
        loss_of(reference, accelerator)
        accelerator.load_from_state_dict(weights_of(job.model), reference)
        assert_same(loss_of(reference, accelerator), plain_loss(plain.model), **ROUNDING)

    state = accelerator.get_state_dict(all_processes=True)
    assert len(state["models"]) == 2 and len(state["optimizers"]) == 1
    expected = job.train(2), loss_of(reference, accelerator)
    job, reference = job_with_reference(1, **zero)
    job.accelerator.load_from_state_dict(state)
    assert_same((job.train(2), loss_of(reference, job.accelerator)), expected)


def model_without_optimizer():
    accelerator = make_accelerator("zero0", "bf16")
    model = accelerator.prepare(seeded_model(0))
    assert type(model.optimizer).__name__ == "BF16_Optimizer"
    state = accelerator.get_state_dict(all_processes=True)
    assert state["optimizers"] == []
    state["models"][0] = seeded_model(5).bfloat16().state_dict()
    accelerator.load_from_state_dict(state)
    assert_same(model.module.head.weight.data, state["models"][0]["head.weight"])
    with pytest.raises(TypeError, match="prepared without one"):
        accelerator.get_state_dict(model.optimizer)


def two_trained_engines(seed):
    accelerator = make_accelerator("zero2", deepspeed_plugins={"first": plugin(2), "second": plugin(3)})
    job = Job(accelerator, seed)
    accelerator.state.select_deepspeed_plugin("second")
    model = seeded_model(seed + 10)
    second, _ = accelerator.prepare(model, torch.optim.Adam(model.parameters(), lr=0.01))

    def train(steps):
        losses = []
        for _ in range(steps):
            # `accelerator.backward` only knows the first engine.
            loss = second(job.local_batch(job.progress.batches))
            second.backward(loss)
            second.step()
            losses.append((loss.item(), job.train(1)))
        return losses

    return accelerator, train


def resume_two_trained_engines():
    accelerator, train = two_trained_engines(0)
    train(2)
    state = accelerator.get_state_dict()
    expected = train(3), accelerator.get_state_dict()
    accelerator, train = two_trained_engines(1)
    accelerator.load_from_state_dict(state)
    assert_same((train(3), accelerator.get_state_dict()), expected)


def fill_zero_init_model():
    import deepspeed

    accelerator = make_accelerator("zero3")
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    with deepspeed.zero.Init(config_dict_or_path=config, dtype=torch.float32):
        model = Model()
    assert model.embed.weight.numel() == 0
    plain = PlainJob(seed=3)
    accelerator.load_from_state_dict(plain.model_state() if accelerator.is_main_process else None, model)
    assert_same(accelerator.get_state_dict(model, all_processes=True), plain.model_state())
    model, _ = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    assert_same(loss_of(model, accelerator), plain_loss(plain.model), **ROUNDING)


def lora(state=None):
    from peft import LoraConfig, get_peft_model

    accelerator = make_accelerator("zero3", "bf16")
    base = language_model(0)
    torch.manual_seed(state is None)
    model = get_peft_model(base, LoraConfig(r=3, target_modules=["c_attn"], fan_in_fan_out=True))
    adapters = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    model, rest = prepare_language_model(accelerator, model)
    targets = {"model": model, **rest}
    if state is None:
        train_language_model(accelerator, model, rest["scheduler"], range(3))
        state = accelerator.get_state_dict(targets, trainable_only=True, all_processes=True)
        assert list(state["model"]) == adapters == list(state["optimizer"]["state"])
    else:
        accelerator.load_from_state_dict(state, targets, trainable_only=True)
    return state, train_language_model(accelerator, model, rest["scheduler"], range(3, 6))


class OddShapes(nn.Module):
    """A scalar, whose moments have the shape of `step`, and a parameter with four dimensions."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(()))
        self.kernel = nn.Parameter(torch.randn(3, 2, 3, 3))

    def forward(self):
        return (self.kernel * self.scale).square().sum()


def odd_shapes(engine):
    def build(seed):
        torch.manual_seed(seed)
        model = OddShapes()
        return model, torch.optim.Adam([model.scale, model.kernel], lr=0.1)

    plain, plain_optimizer = build(0)
    accelerator = make_accelerator(engine)
    model, _ = accelerator.prepare(*build(0))
    for seed in (1, 2):
        plain().backward()
        plain_optimizer.step()
        plain_optimizer.zero_grad()
        accelerator.backward(model())
        state = accelerator.get_state_dict(all_processes=True)
        assert_same(state["models"][0], plain.state_dict(), **ROUNDING)
        slots = {name: plain_optimizer.state[getattr(plain, name)] for name in ("scale", "kernel")}
        assert_same(state["optimizers"][0]["state"], slots, **ROUNDING)
        accelerator = make_accelerator(engine)
        model, _ = accelerator.prepare(*build(seed))
        accelerator.load_from_state_dict(state)


def freeze_between_calls():
    accelerator = make_accelerator("zero3")
    bare = nn.Linear(3, 2)
    model, _ = accelerator.prepare(bare, torch.optim.AdamW(bare.parameters()))
    for trains, names in [(True, ["weight", "bias"]), (False, ["weight"]), (True, ["weight", "bias"])]:
        bare.bias.requires_grad_(trains)
        assert list(accelerator.get_state_dict(model, trainable_only=True, all_processes=True)) == names


@require_deepspeed
class ModelsTest(unittest.TestCase):
    def test_trainable_only_follows_a_parameter_that_is_frozen_between_calls(self):
        launch(freeze_between_calls, 2)

    @parameterized.expand([({},), ({"offload_param": {"device": "cpu"}},)])
    def test_a_frozen_zero3_reference_is_overwritten(self, zero):
        launch(overwrite_reference, 2, zero)

    def test_a_model_prepared_alone_has_no_optimizer(self):
        launch(model_without_optimizer, 2)

    def test_two_trained_engines_resume(self):
        launch(resume_two_trained_engines, 2)

    def test_a_zero_init_model_is_filled_before_it_is_prepared(self):
        launch(fill_zero_init_model, 3)

    @require_peft
    def test_lora_adapters_alone_resume_on_zero3(self):
        expected = launch(lora, 2)
        assert_same(launch(lora, 2, expected[0][0]), expected)

    @parameterized.expand(["zero2", "zero3"])
    def test_odd_shapes(self, engine):
        launch(odd_shapes, 3, engine)
