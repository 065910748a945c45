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
"""Reading and writing URLs, against an S3 server."""

import itertools
import os
import subprocess
import sys
import threading
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp

from accelerate.state_dict.files import remote
from accelerate.test_utils.testing import slow
from accelerate.utils import DamagedCheckpointError, is_deepspeed_available, read_state_dict, write_state_dict

from ..harness import PlainJob, assert_same, launch, make_accelerator
from .saves import check_random_kills, step_in, steps


def test_both_forms_and_what_is_no_save(bucket):
    run = f"{bucket.url}/run"
    with pytest.raises(FileNotFoundError, match=run):
        read_state_dict(run)
    write_state_dict(steps()[0].full, run, blocking=False).result()
    write_state_dict(steps()[1].sharded[1], run)
    assert step_in(run) == 0
    write_state_dict(steps()[1].sharded[0], run)
    assert step_in(run) == 1 and len(bucket.fs.ls(run)) == 5
    rare = {"fp8": torch.ones(4).to(torch.float8_e4m3fn), "complex": torch.tensor([1j, 2]), "empty": torch.ones(0, 2)}
    write_state_dict(rare, f"{bucket.url}/steps/step_3")
    assert_same(read_state_dict(f"{bucket.url}/steps", form="full"), rare)

    for call in (read_state_dict, lambda url: write_state_dict({"step": 1}, url)):
        with pytest.raises(OSError, match="bucket .* does not exist") as raised:
            call(f"{bucket.url}-absent/run")
        assert not isinstance(raised.value, FileNotFoundError)
    bucket.fault = lambda method, path: 403
    with pytest.raises(OSError, match=f"{run}: PermissionError"):
        read_state_dict(run)


def wide_job(engine, seed):
    accelerator = make_accelerator(engine)
    torch.manual_seed(seed)
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(2)))
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    return accelerator, {"model": model, "optimizer": optimizer}


def save_wide(engine, url):
    accelerator, targets = wide_job(engine, 0)
    accelerator.backward(targets["model"](torch.randn(2, 2048, device=accelerator.device)).square().mean())
    targets["optimizer"].step()
    write_state_dict(accelerator.get_state_dict(targets, form="sharded"), url, blocking=False).result()
    return accelerator.get_state_dict(targets)


def resume_wide(url):
    accelerator, targets = wide_job("fsdp2", 1)
    os.environ["AWS_ACCESS_KEY_ID"] = f"process{accelerator.process_index}"
    accelerator.load_from_state_dict(read_state_dict(url), targets)
    return accelerator.get_state_dict(targets)


def test_each_process_fetches_its_share_on_another_engine(bucket):
    saved = launch(save_wide, 2, "zero3" if is_deepspeed_available() else "fsdp2", bucket.url + "/run")[0]
    resumed = launch(resume_wide, 3, bucket.url + "/run")[0]
    assert_same((resumed["model"], resumed["optimizer"]["state"]), (saved["model"], saved["optimizer"]["state"]))
    share = 3 * sum(tensor.nbytes for tensor in saved["model"].values()) / 3
    assert all(0.99 * share < bucket.sent[f"process{rank}"] < 1.2 * share for rank in range(3)), bucket.sent


def load_broken(url):
    import s3fs

    accelerator, fs = make_accelerator("single"), s3fs.S3FileSystem()
    targets = {name: torch.nn.Linear(1024, 1024, bias=False) for name in ("a", "b")}
    write_state_dict(accelerator.get_state_dict(targets), url)
    (name,) = fs.glob(f"{url}/*.safetensors")
    data = bytearray(fs.cat(name))
    data[-600_000] ^= 1
    fs.pipe(name, bytes(data))
    with pytest.raises(DamagedCheckpointError, match=f"(?s){name}.*may be partly written"):
        accelerator.load_from_state_dict(read_state_dict(url), targets)
    # A script that catches `FileNotFoundError` must not take this for a fresh start.
    state = read_state_dict(url)
    fs.rm(name)
    with pytest.raises(OSError, match=name) as raised:
        accelerator.load_from_state_dict(state, targets)
    assert not isinstance(raised.value, FileNotFoundError)


def test_a_load_says_what_it_has_written_when_the_data_is_bad(bucket):
    launch(load_broken, 1, bucket.url + "/run")


@slow
def test_errors_of_the_server_give_a_retry_or_an_error(bucket):
    run, large = f"{bucket.url}/run", {"weight": torch.rand(10 << 20)}
    faults = itertools.cycle([503, None, None, "drop", None, None, 500, None, None, "cut", None, None, None])
    # A reply that is lost when an upload is begun or completed cannot be asked for again.
    bucket.fault = lambda method, path: None if method == "POST" else next(faults)
    write_state_dict(large, run)
    assert_same(read_state_dict(run, form="full"), large)

    for fault, suffix in ((500, ".safetensors"), ("drop", ".safetensors"), (403, ".done")):
        bucket.fault = lambda method, path: fault if method == "PUT" and path.endswith(suffix) else None
        with pytest.raises(OSError, match=f"Cannot write {run}/state-"):
            write_state_dict({"weight": -large["weight"]}, run)
        assert_same(read_state_dict(run, form="full"), large)
        assert not bucket.fs.list_multipart_uploads(bucket.url.removeprefix("s3://"))

    state = read_state_dict(run)
    bucket.fault = lambda method, path: "cut"
    with pytest.raises(OSError, match=f"Cannot read {run}/state-"):
        state["weight"].full_tensor()
    bucket.fault = lambda method, path: None
    assert_same(state["weight"].full_tensor(), large["weight"])


@slow
def test_kills_at_random_moments(bucket):
    check_random_kills(bucket.url + "/run", 8)


def save_experts(folder):
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = dict(vocab_size=32, hidden_size=16, intermediate_size=24, num_hidden_layers=1, num_attention_heads=2)
    model = MixtralForCausalLM(MixtralConfig(**sizes, num_key_value_heads=2, num_local_experts=3))
    model.save_pretrained(folder, max_shard_size="8KB")
    return model.config, model.state_dict()


def load_experts(config, url):
    from transformers import MixtralForCausalLM

    accelerator = make_accelerator("fsdp2")
    model = accelerator.prepare(MixtralForCausalLM(config))
    accelerator.load_from_state_dict(read_state_dict(url), model)
    return accelerator.get_state_dict(model, form="full")


@slow
def test_a_hub_folder(bucket, tmp_path):
    pytest.importorskip("transformers")
    ((config, weights),) = launch(save_experts, 1, tmp_path)
    bucket.fs.put(str(tmp_path), bucket.url + "/hub", recursive=True)
    assert_same(launch(load_experts, 2, config, bucket.url + "/hub")[0], weights)


def test_the_files_of_torch(bucket, tmp_path):
    job = PlainJob()
    job.train(1)
    state = {"model": job.model_state(), "optimizer": job.optimizer.state_dict(), "turned": torch.rand(2, 3).T}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save(state, checkpoint_id=tmp_path / "dcp", no_dist=True)
    torch.save(state, tmp_path / "file.pt")
    bucket.fs.put(str(tmp_path), bucket.url + "/torch", recursive=True)
    for name in ("dcp", "file.pt"):
        assert_same(read_state_dict(f"{bucket.url}/torch/{name}", form="full"), state)


def test_a_download_is_parallel_and_bounded(bucket, monkeypatch):
    monkeypatch.setattr(remote, "_REQUEST_BLOCKS", 1)
    weight = torch.rand(4 << 20)
    write_state_dict({"weight": weight}, bucket.url)
    stored, together = read_state_dict(bucket.url)["weight"], threading.Barrier(4, timeout=30)
    requests = itertools.count()

    def answer_the_first_four_together(method, path):
        if next(requests) < 4:
            together.wait()

    bucket.fault = answer_the_first_four_together
    assert torch.equal(stored.full_tensor(), weight) and not together.broken
    kept = stored.views.pieces[0].file.location.downloader._started.values()
    assert sum(len(future.result()) for future in kept) <= weight.nbytes / 2
    assert bucket.sent["test"] < 1.1 * weight.nbytes


@slow
@pytest.mark.parametrize("program", ["save()", "atexit.register(save)"])
def test_a_write_outlasts_the_main_thread(bucket, monkeypatch, program):
    # Unlike an address, a name is looked up in a thread pool.
    monkeypatch.setenv("AWS_ENDPOINT_URL", os.environ["AWS_ENDPOINT_URL"].replace("127.0.0.1", "localhost"))
    code = (
        "import atexit, sys; from accelerate.utils import write_state_dict\n"
        "def save(): write_state_dict({'step': 1}, sys.argv[1], blocking=False)\n"
    )
    subprocess.run([sys.executable, "-c", code + program, bucket.url + "/run"], check=True, timeout=120)
    assert read_state_dict(bucket.url + "/run") == {"step": 1}
