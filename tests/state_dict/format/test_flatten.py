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
import enum
import json
import sys
import tempfile
import unittest
from collections import Counter, OrderedDict, UserDict, defaultdict, namedtuple
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from parameterized import parameterized
from safetensors import safe_open
from safetensors.torch import save_file

from accelerate.state_dict.format.flatten import METADATA_KEY
from accelerate.state_dict.format.layout import FORMAT_VERSION, MAX_DEPTH
from accelerate.test_utils.testing import slow
from accelerate.utils import flatten_state_dict, unflatten_state_dict

from ..harness import Model, PlainJob, assert_same


seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow])


def through_file(state, **extra_metadata):
    tensors, metadata = flatten_state_dict(state)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "state.safetensors"
        save_file(tensors, path, {**metadata, **extra_metadata})
        with safe_open(path, framework="pt") as file:
            return unflatten_state_dict({name: file.get_tensor(name) for name in file.keys()}, file.metadata())


def metadata_for(node, version=FORMAT_VERSION):
    return {METADATA_KEY: json.dumps({"version": version, "state": node})}


def nest(depth, wrap, value=0):
    for _ in range(depth):
        value = wrap(value)
    return value


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.integers(0, 3), max_size=3))
    dtype = draw(st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex128]))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    tensor = torch.randint(-2, 9, shape, generator=generator).to(dtype)
    return tensor.permute(draw(st.permutations(range(len(shape)))))


# Few letters, so that paths often read alike.
keys = st.recursive(
    st.text("a0/#", max_size=3) | st.integers(0, 1) | st.none() | st.binary(max_size=1),
    lambda inner: st.tuples(inner, inner) | st.frozensets(inner, max_size=2),
    max_leaves=3,
)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4)
states = st.recursive(
    tensors() | st.one_of(scalars, st.complex_numbers(), st.binary(), st.sets(keys, max_size=3)),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner),
    max_leaves=12,
)
KINDS = "dict Counter list tuple set tensor complex_tensor int float complex bytes dtype device Size".split()
nodes = st.recursive(
    scalars | st.sampled_from(["w", "0x1f", "nan", "cpu", "torch.int8"]),
    lambda inner: st.builds(lambda kind, items: [kind, *items], st.sampled_from(KINDS), st.lists(inner, max_size=4))
    | st.lists(inner, max_size=2)
    | st.dictionaries(st.text(max_size=1), inner, max_size=1),
    max_leaves=8,
)


class RoundTripTest(unittest.TestCase):
    def test_training_state(self):
        job = PlainJob()
        job.train(2)
        state = {
            "model": job.model.state_dict(),
            "optimizer": job.optimizer.state_dict(),
            "scheduler": torch.optim.lr_scheduler.MultiStepLR(job.optimizer, [3, 3, 5]).state_dict(),
            "rng": torch.get_rng_state(),
        }
        loaded = through_file(state, format="pt", author="someone")
        assert_same(loaded, state)
        assert type(loaded["scheduler"]["milestones"]) is Counter
        assert loaded["model"]["head.weight"] is loaded["model"]["embed.weight"]

    @parameterized.expand(
        [
            ("empty", [{}, [], (), set(), frozenset(), "", b""]),
            ("floats", [float("nan"), float("inf"), -float("inf"), -0.0, 5e-324, 1.0, complex(-0.0, float("inf"))]),
            ("integers", [0, True, 2**64 - 1, -(2**64), 7**10_000]),
            ("torch", [torch.bfloat16, torch.device("cuda:1"), torch.Size([2, 0]), torch.Size([])]),
            ("strings_like_nodes", ["tensor", "w"]),
            ("root_tensor", torch.ones(2)),
            ("scalar_and_empty_tensors", [torch.tensor(3), torch.ones(0, 3), torch.ones(0, dtype=torch.cfloat)]),
            ("awkward_names", {key: torch.rand(1) for key in ["", "__metadata__", "\ud800", "\0", 0, "0", (0, "é")]}),
            ("names_that_collide", {"a/b": torch.rand(1), "a/b#2": torch.rand(1), "a": {"b": torch.rand(1)}}),
        ]
    )
    def test_values(self, _, state):
        assert_same(through_file(state), state)

    def test_mappings_keep_their_order_and_known_classes(self):
        items = {"b": 2, "a": 1}
        state = [OrderedDict(items), Counter(items), defaultdict(int, items), MappingProxyType(items), UserDict(items)]
        loaded = through_file(state)
        assert [type(mapping) for mapping in loaded] == [OrderedDict, Counter, dict, dict, dict]
        assert all(list(mapping.items()) == [("b", 2), ("a", 1)] for mapping in loaded)

    def test_views_of_one_storage(self):
        base = torch.arange(16.0).reshape(4, 4)
        pairs = torch.view_as_complex(base.view(8, 2))
        state = [base, base.t(), base[:2], base[1:3], base[:, 0], base[0, 0].expand(3), base.view(torch.int32)]
        state += [pairs, pairs.conj(), pairs.imag, pairs.conj().imag]
        flat, _ = flatten_state_dict(state)
        assert len({tensor.untyped_storage().data_ptr() for tensor in flat.values()}) == len(state)
        assert_same(through_file(state), state)

    def test_complex_tensors_are_aligned_wherever_the_file_has_them(self):
        state = {"z": torch.arange(4.0).to(torch.complex128)}
        for padding in ("", "8 bytes."):
            loaded = through_file(state, padding=padding)
            assert loaded["z"].data_ptr() % 16 == 0
            assert_same(loaded, state)

    def test_tensors_made_on_access_are_not_taken_for_ties(self):
        class Lazy(UserDict):
            def __getitem__(self, key):
                return torch.arange(key, key + 6).reshape(2, 3).t()

        state = Lazy(dict.fromkeys(range(20)))
        assert_same(through_file(state), state)

    def test_a_model_keeps_its_names_and_is_not_copied(self):
        model = Model()
        flat, metadata = flatten_state_dict(model.state_dict(keep_vars=True))
        assert list(flat) == [name for name in model.state_dict() if name != "head.weight"]
        assert flat["embed.weight"].data_ptr() == model.embed.weight.data_ptr()
        assert not flat["embed.weight"].requires_grad
        assert metadata["format"] == "pt"

    def test_the_format_is_stable(self):
        flat, metadata = flatten_state_dict({"opt": {0: [torch.ones(1)], "betas": (0.5, float("inf"))}})
        assert list(flat) == ["opt/0/0"]
        assert metadata["accelerate_state"] == (
            '{"version":1,"state":["dict","opt",["dict",0,["list",["tensor","opt/0/0"]],'
            '"betas",["tuple",0.5,["float","inf"]]]]}'
        )

    @seeded
    @given(states)
    def test_any_state(self, state):
        assert_same(through_file([state, state]), [state, state])


class BadStateTest(unittest.TestCase):
    @parameterized.expand(
        [
            ("object", object()),
            ("array", np.ones(2)),
            ("named_tuple", namedtuple("Pair", "a b")(1, 2)),
            ("enum", enum.IntEnum("Phase", "warmup").warmup),
            ("sparse", torch.eye(2).to_sparse()),
            ("meta", torch.ones(2, device="meta")),
            ("subclass", torch.ones(2).as_subclass(type("Shard", (torch.Tensor,), {}))),
            ("tensor_as_key", {(torch.ones(1),): 1}),
            ("tensor_in_set", {torch.ones(1)}),
        ]
    )
    def test_other_types_raise_with_their_path(self, _, value):
        with pytest.raises(TypeError, match=r"`custom/1"):
            flatten_state_dict({"custom": [0, value]})

    def test_a_state_that_contains_itself(self):
        state = {"a": []}
        state["a"].append(state)
        with pytest.raises(ValueError, match=r"`a/0`: it contains itself"):
            flatten_state_dict(state)

    def test_keys_that_could_not_be_read_back(self):
        with pytest.raises(ValueError, match="keys have one hash"):
            flatten_state_dict({i * sys.hash_info.modulus: 0 for i in range(300)})
        assert through_file(dict.fromkeys(2**i for i in range(2000))) == dict.fromkeys(2**i for i in range(2000))

    @parameterized.expand([("list", lambda value: [value]), ("dict", lambda value: {"k": value})])
    def test_nesting_limit(self, _, wrap):
        deepest = wrap(nest(MAX_DEPTH, wrap))
        assert through_file(deepest) == deepest
        for depth in (MAX_DEPTH + 2, 10_000):
            with pytest.raises(ValueError, match=f"more than {MAX_DEPTH} levels"):
                flatten_state_dict(nest(depth, wrap))


class BadMetadataTest(unittest.TestCase):
    @parameterized.expand(
        [
            ("none", None, "needs no unflattening"),
            ("foreign", {"format": "pt"}, "needs no unflattening"),
            ("not_text", {METADATA_KEY: 1}, "damaged"),
            ("not_an_object", {METADATA_KEY: "[1]"}, "damaged"),
            ("no_state", {METADATA_KEY: '{"version": 1}'}, "damaged"),
            ("version_as_text", metadata_for(0, version="1"), "damaged"),
            ("newer", metadata_for(0, version=FORMAT_VERSION + 1), f"format version {FORMAT_VERSION + 1}"),
            ("deep", metadata_for(nest(MAX_DEPTH + 2, lambda node: ["list", node])), "levels deep"),
            ("deeper_than_the_stack", {METADATA_KEY: "[" * 1_000_000}, "damaged"),
        ]
    )
    def test_unreadable(self, _, metadata, message):
        with pytest.raises(ValueError, match=message):
            unflatten_state_dict({}, metadata)

    @parameterized.expand(
        [
            ("unknown_kind", ["pickle", "gAQu"]),
            ("key_without_value", ["dict", "a"]),
            ("repeated_key", ["dict", "a", 1, "a", 2]),
            ("keys_with_one_hash", ["set", *(["int", hex(i * sys.hash_info.modulus)] for i in range(300))]),
            ("list_as_key", ["dict", ["tuple", ["list"]], 1]),
            ("tensor_as_key", ["dict", ["tensor", "w"], 1]),
            ("length_for_bytes", ["bytes", 2**40]),
            ("shape_for_tensor", ["tensor", [2**40]]),
            ("size_beyond_64_bits", ["Size", 2**80]),
            ("not_base64", ["bytes", "!"]),
            ("function_for_dtype", ["dtype", "torch.load"]),
            ("unknown_device", ["device", "abacus"]),
            ("not_complex", ["complex_tensor", "w"]),
        ]
    )
    def test_damage_is_reported_by_path(self, _, node):
        with pytest.raises(ValueError, match=r"damaged at `x/0"):
            unflatten_state_dict({"w": torch.ones(3)}, metadata_for(["dict", "x", ["list", node]]))

    def test_tensors_of_another_state(self):
        flat, metadata = flatten_state_dict({"a": {"b": torch.ones(1)}})
        with pytest.raises(ValueError, match=r"'a/b' for `a/b` is missing"):
            unflatten_state_dict({}, metadata)
        with pytest.raises(ValueError, match=r"does not mention the tensors \['c'\]"):
            unflatten_state_dict({**flat, "c": torch.ones(1)}, metadata)

    def test_swapped_arguments(self):
        flat, metadata = flatten_state_dict({"a": torch.ones(1)})
        with pytest.raises(TypeError, match=r"unflatten_state_dict\(tensors, metadata\)"):
            unflatten_state_dict(metadata, flat)

    def check_refused_or_well_formed(self, flat, metadata):
        try:
            state = unflatten_state_dict(flat, metadata)
        except ValueError as error:
            assert "metadata" in str(error)
        else:
            first = flatten_state_dict(state)
            assert_same(flatten_state_dict(unflatten_state_dict(*first)), first)

    @settings(seeded, max_examples=300)
    @given(nodes)
    def test_any_node(self, node):
        self.check_refused_or_well_formed({"w": torch.ones(2)}, metadata_for(["list", node, ["tensor", "w"]]))

    @slow
    @seeded
    @given(states, st.data())
    def test_any_edit(self, state, data):
        flat, metadata = flatten_state_dict(state)
        text = metadata[METADATA_KEY]
        start = data.draw(st.integers(0, len(text)))
        end = data.draw(st.integers(start, start + 4))
        edited = text[:start] + data.draw(st.text('[]{},"0-ex', max_size=2)) + text[end:]
        self.check_refused_or_well_formed(flat, {METADATA_KEY: edited})
