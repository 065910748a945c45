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
"""Dataloaders of every kind, and a loop that records all that a resume could get wrong."""

import dataclasses
import io
import itertools
import random
import warnings
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    Sampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    get_worker_info,
)

from accelerate.utils import DataLoaderConfiguration, RNGState, set_seed

from ..harness import make_accelerator


# Odd, and no multiple of a batch size, so that every last batch is uneven.
LENGTH = 13


class Numbers(Dataset):
    def __init__(self, length=LENGTH):
        self.length = length
        self.reads = []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.reads.append(index)
        return torch.tensor(float(index))


class Augmented(Numbers):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(random.getrandbits(32))

    def __getitem__(self, index):
        noise = torch.rand(()) + np.random.rand() + random.random() + self.rng.random()
        return super().__getitem__(index) + noise / 4


class Jitter:
    def __init__(self):
        self.rng = random.Random(random.getrandbits(32))

    def __call__(self, sample):
        return sample + self.rng.random() / 4


class Transformed(Numbers):
    """Its samples also tell which worker has read them, and with which seed."""

    def __init__(self):
        super().__init__()
        self.transform = Jitter()

    def __getitem__(self, index):
        worker = get_worker_info()
        return self.transform(super().__getitem__(index)) + (worker.id + worker.seed % 97 / 97 + np.random.rand()) / 8


class Masking:
    """Creates its generator on first use, as transformers' collator for masked language modelling does."""

    generator = None

    def __call__(self, samples):
        self.generator = self.generator or torch.Generator().manual_seed(get_worker_info().id)
        return torch.stack(samples) + torch.rand(len(samples), generator=self.generator) / 2


def add_noise(samples, rng):
    return torch.stack(samples) + rng.random() / 2


class ByEpoch(Numbers):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return super().__getitem__(index) + 100 * self.epoch


class Stream(IterableDataset):
    """Shuffled when an epoch starts. Each worker reads its own part."""

    def __init__(self, length=LENGTH, augment=False):
        self.length, self.augment = length, augment

    def __iter__(self):
        worker = get_worker_info()
        numbers = range(self.length) if worker is None else range(worker.id, self.length, worker.num_workers)
        for index in torch.randperm(len(numbers)).tolist():
            yield numbers[index] + (torch.rand(()) if self.augment else torch.zeros(()))


class StreamByEpoch(IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(torch.randperm(LENGTH, generator=torch.Generator().manual_seed(self.epoch)).float())


class StatefulStream(IterableDataset):
    def __init__(self, length=12):
        self.length, self.position, self.laps = length, 0, 0
        self.reads = []

    def __iter__(self):
        worker = get_worker_info()
        while self.position < self.length:
            self.position += 1
            self.reads.append(self.position - 1)
            yield torch.tensor(self.position - 1.0 + 100 * self.laps + (0 if worker is None else 1000 * worker.id))
        self.position, self.laps = 0, self.laps + 1

    def state_dict(self):
        return {"position": self.position, "laps": self.laps}

    def load_state_dict(self, state):
        self.position, self.laps = state["position"], state["laps"]


class NoisyStatefulStream(StatefulStream):
    def __iter__(self):
        return (sample + torch.rand(()) for sample in super().__iter__())


class Reshuffled(StatefulStream):
    """NumPy shuffles a tensor into duplicates, so `order` has to come back as an array."""

    def __init__(self):
        super().__init__()
        self.order = np.arange(self.length)

    def __iter__(self):
        if self.position == 0:
            np.random.default_rng(self.laps).shuffle(self.order)
        for _ in super().__iter__():
            yield torch.tensor(float(self.order[self.position - 1]))

    def state_dict(self):
        return super().state_dict() | {"order": self.order.copy()}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.order = state["order"]


class Bookmarked(IterableDataset):
    """Its `load_state_dict` notes where the next `iter` starts."""

    def __init__(self):
        self.start = self.position = 0

    def __iter__(self):
        self.position, self.start = self.start, 0
        while self.position < 12:
            self.position += 1
            yield torch.tensor(float(self.position))

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = state["position"]


class StatefulNumbers(Numbers):
    served = 0

    def __getitem__(self, index):
        self.served += 1
        return super().__getitem__(index) + 100 * self.served

    def state_dict(self):
        return {"served": self.served}

    def load_state_dict(self, state):
        self.served = state["served"]


class Custom(Sampler):
    def __len__(self):
        return LENGTH


class FromGlobals(Custom):
    def __iter__(self):
        order = np.random.permutation(torch.randperm(LENGTH).numpy()).tolist()
        random.shuffle(order)
        return iter(order)


class LazyFromGlobal(Custom):
    def __iter__(self):
        for _ in range(LENGTH):
            yield torch.randint(LENGTH, ()).item()


class LazyFromOwn(Custom):
    """Each draw depends on the earlier ones."""

    def __init__(self):
        self.numpy = np.random.RandomState(random.getrandbits(32))
        self.python = None

    def __iter__(self):
        self.python = self.python or random.Random(0)
        pool = list(range(LENGTH))
        while pool:
            yield pool.pop((self.numpy.randint(99) + self.python.randrange(99)) % len(pool))


class Reseeded(Custom):
    def __init__(self):
        self.rng = random.Random(0)

    def set_epoch(self, epoch):
        self.rng.seed(epoch)

    def __iter__(self):
        for _ in range(LENGTH):
            yield self.rng.randrange(LENGTH)


class Counting(Custom):
    def __init__(self):
        self.calls = 0

    def __iter__(self):
        self.calls += 1
        return iter(np.random.default_rng(self.calls).permutation(LENGTH).tolist())


class Seeded(Custom):
    def __init__(self):
        self.seed, self._base_seed = random.getrandbits(31), np.int64(random.getrandbits(31))

    def __iter__(self):
        return iter(np.random.default_rng([self.seed, self._base_seed]).permutation(LENGTH).tolist())


class Rotating(Custom):
    """Only its `state_dict` holds its order."""

    def __init__(self):
        self.order = random.sample(range(LENGTH), LENGTH)

    def __iter__(self):
        yield from self.order
        self.order = self.order[3:] + self.order[:3]

    def state_dict(self):
        return {"order": self.order}

    def load_state_dict(self, state):
        self.order = state["order"]


class SwappedByEpoch(Rotating):
    def set_epoch(self, epoch):
        self.order = self.order[::-1]


class Buckets:
    """Batches of varying size, drawn as soon as `iter` is called."""

    def __iter__(self):
        return iter([part.tolist() for part in torch.randperm(LENGTH).split([1, 3, 2, 4, 1, 2])])

    def __len__(self):
        return 6


@dataclasses.dataclass
class Case:
    """`options` holds, or makes, the arguments of a `DataLoader`. The rest configures the `Accelerator`."""

    options: object = dataclasses.field(default_factory=dict)
    dataset: object = Numbers
    config: dict = dataclasses.field(default_factory=dict)
    rng_types: object = None
    set_epoch: bool = False
    dataloader_class: object = DataLoader

    def prepare(self, seed, accelerator=None, **overrides):
        """Each seed, and each process, has other generators, so that nothing agrees by accident."""
        if accelerator is None:
            accelerator = make_accelerator(
                "ddp", dataloader_config=DataLoaderConfiguration(**self.config), rng_types=self.rng_types
            )
        set_seed(100 * seed + accelerator.process_index)
        options = (self.options() if callable(self.options) else self.options) | overrides
        if "batch_sampler" not in options:
            options.setdefault("batch_size", 2)
        if options.get("num_workers"):
            # The launched processes would otherwise start workers through a server of their own.
            options["multiprocessing_context"] = "fork"
        return accelerator, accelerator.prepare(self.dataloader_class(self.dataset(), **options))


def _generator():
    return torch.Generator().manual_seed(random.getrandbits(32))


def _torchdata_loader(*args, **kwargs):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(*args, **kwargs)


SHUFFLE = {"shuffle": True}
WORKERS = {"num_workers": 1}
PERSISTENT = {"num_workers": 1, "persistent_workers": True}
SEEDABLE = {"use_seedable_sampler": True}
DISPATCH = {"dispatch_batches": True}
NO_DISPATCH = {"dispatch_batches": False}
STATEFUL = {"use_stateful_dataloader": True}

CASES = {
    "sequential": Case(),
    "shuffled": Case(SHUFFLE),
    "generator": Case(lambda: {"shuffle": True, "generator": _generator()}),
    "replacement": Case(lambda: {"sampler": RandomSampler(range(LENGTH), True, 70), "batch_size": 9}),
    "seedable": Case(SHUFFLE, config=SEEDABLE),
    "seedable_set_epoch": Case(SHUFFLE, config=SEEDABLE, set_epoch=True),
    "weighted": Case(lambda: {"sampler": WeightedRandomSampler(range(1, LENGTH + 1), 11)}),
    "subset": Case(lambda: {"sampler": SubsetRandomSampler(range(2, LENGTH))}),
    "from_globals": Case(lambda: {"sampler": FromGlobals()}),
    "lazy_from_global": Case(lambda: {"sampler": LazyFromGlobal()}),
    "lazy_from_own": Case(lambda: {"sampler": LazyFromOwn()}),
    "reseeded": Case(lambda: {"sampler": Reseeded()}, set_epoch=True),
    "counting": Case(lambda: {"sampler": Counting()}),
    "seeded": Case(lambda: {"sampler": Seeded()}),
    "buckets": Case(lambda: {"batch_sampler": Buckets()}),
    "sampler_of_batches": Case(
        lambda: {"sampler": BatchSampler(RandomSampler(range(LENGTH)), 2, False), "batch_size": 1},
        lambda: torch.arange(float(LENGTH)),
    ),
    "augmented": Case(SHUFFLE, Augmented),
    "synchronized_torch": Case(lambda: {"sampler": FromGlobals()}, rng_types=["torch"]),
    "drop_last": Case(SHUFFLE | {"drop_last": True}),
    "split": Case(SHUFFLE | {"batch_size": 4}, config={"split_batches": True}),
    "dispatch": Case(SHUFFLE, Augmented, DISPATCH),
    "dispatch_split": Case(SHUFFLE | {"batch_size": 4}, config=DISPATCH | {"split_batches": True}),
    "dispatch_drop_last": Case(SHUFFLE | {"drop_last": True}, config=DISPATCH),
    "stream": Case(dataset=lambda: Stream(augment=True)),
    "stream_sharded": Case(dataset=lambda: Stream(augment=True), config=NO_DISPATCH),
    "stream_by_epoch": Case(dataset=StreamByEpoch, set_epoch=True),
}
WORKER_CASES = {
    "workers": Case(SHUFFLE | {"num_workers": 2}),
    "workers_buckets": Case(lambda: {"batch_sampler": Buckets()} | WORKERS),
    "workers_lazy": Case(lambda: {"sampler": LazyFromOwn()} | WORKERS),
    "workers_stream": Case({"num_workers": 2}, lambda: Stream(augment=True)),
    "persistent": Case(SHUFFLE | PERSISTENT, ByEpoch),
    "persistent_dispatch": Case(SHUFFLE | PERSISTENT, config=DISPATCH),
    "persistent_stream": Case(PERSISTENT, StreamByEpoch),
}
STATEFUL_CASES = {
    "stateful": Case(SHUFFLE, Augmented, STATEFUL),
    "stateful_dispatch": Case(SHUFFLE, config=STATEFUL | DISPATCH),
    "stateful_buckets": Case(lambda: {"batch_sampler": Buckets()}, config=STATEFUL),
    "stateful_samplers": Case(SHUFFLE, config=STATEFUL, dataloader_class=_torchdata_loader),
    "stateful_dataset": Case(SHUFFLE, StatefulNumbers, STATEFUL),
    "stateful_plain_stream": Case(dataset=Stream, config=STATEFUL),
    "stateful_stream": Case(dataset=StatefulStream, config=STATEFUL),
    "stateful_arrays": Case(dataset=Reshuffled, config=STATEFUL),
    "stateful_stream_sharded": Case(dataset=StatefulStream, config=STATEFUL | NO_DISPATCH),
    "stateful_sampler": Case(lambda: {"sampler": Rotating()}, config=STATEFUL),
    "stateful_sampler_by_epoch": Case(lambda: {"sampler": SwappedByEpoch()}, config=STATEFUL),
}
STATEFUL_WORKER_CASES = {
    "stateful_workers": Case(SHUFFLE | WORKERS, config=STATEFUL),
    "stateful_workers_seedable": Case(SHUFFLE | WORKERS, config=STATEFUL | SEEDABLE),
    "stateful_workers_stream": Case({"num_workers": 2}, lambda: StatefulStream(4), STATEFUL),
    "stateful_workers_sampler": Case(lambda: {"sampler": Rotating()} | WORKERS, config=STATEFUL),
    "stateful_persistent": Case(SHUFFLE | PERSISTENT, config=STATEFUL),
    "stateful_persistent_stream": Case(PERSISTENT, lambda: StatefulStream(8), STATEFUL),
}
TWO = {"num_workers": 2}
NOISY_WORKER_CASES = {
    "workers_noise": Case(SHUFFLE | TWO, Augmented),
    "workers_masking": Case(lambda: SHUFFLE | {"num_workers": 3, "prefetch_factor": 1, "collate_fn": Masking()}),
    "workers_transform": Case(lambda: TWO | {"sampler": FromGlobals(), "worker_init_fn": np.random.seed}, Transformed),
    "workers_noise_dispatch": Case(SHUFFLE | TWO, Augmented, DISPATCH),
    "workers_partial": Case(lambda: TWO | {"collate_fn": partial(add_noise, rng=random.Random(random.random()))}),
    "persistent_noise": Case(SHUFFLE | PERSISTENT | TWO, Augmented),
    "persistent_transform": Case(SHUFFLE | PERSISTENT | TWO, Transformed),
    # The samples that `drop_last` drops have drawn too.
    "persistent_noise_stream": Case(PERSISTENT | TWO | {"drop_last": True}, lambda: Stream(augment=True), NO_DISPATCH),
    "stateful_workers_noise": Case(SHUFFLE | TWO, Augmented, STATEFUL),
    "stateful_persistent_noise": Case(SHUFFLE | PERSISTENT | TWO, Augmented, STATEFUL),
    "stateful_workers_noise_stream": Case(TWO, lambda: NoisyStatefulStream(8), STATEFUL),
    "stateful_persistent_noise_stream": Case(PERSISTENT, lambda: NoisyStatefulStream(8), STATEFUL),
}
ALL_CASES = CASES | WORKER_CASES | STATEFUL_CASES | STATEFUL_WORKER_CASES | NOISY_WORKER_CASES
# For several processes only. On one, torchdata hands the dataset its state.
ALL_CASES["stateful_bookmarked"] = Case(dataset=Bookmarked, config=STATEFUL | NO_DISPATCH)


def save(accelerator, dataloader):
    """The dataloader's and the global generators' state, by way of a file."""
    file = io.BytesIO()
    torch.save(accelerator.get_state_dict({"data": dataloader, "rng": RNGState()}, all_processes=True), file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def load(accelerator, dataloader, state, **options):
    return accelerator.load_from_state_dict(state, {"data": dataloader, "rng": RNGState()}, **options)


def observe(dataloader, batch):
    """What a training step sees. It draws from every global generator, as dropout would."""
    inner = getattr(dataloader, "dataloader", dataloader)
    gradient_state = (inner.end_of_dataloader, inner.remainder) if inner is dataloader else None
    draws = torch.rand(()).item(), np.random.rand(), random.random()
    return dataloader.iteration, dataloader.batches_yielded, batch.flatten().tolist(), gradient_state, draws


def run(dataloader, epochs=2, set_epoch=False, pause=lambda steps: None):
    """The resume loop. `pause` is called first, after each batch and after each epoch, with the steps done so far."""
    steps = []
    pause(steps)
    for epoch in range(dataloader.iteration, epochs):
        if set_epoch:
            dataloader.set_epoch(epoch)
        for batch in dataloader:
            steps.append(observe(dataloader, batch))
            pause(steps)
        pause(steps)
    return steps


def run_and_save(accelerator, dataloader, only=None, **options):
    """The steps of a run, and for each pause, or `only` one, the number of steps before it and the state."""
    states, pauses = [], itertools.count()

    def pause(steps):
        if only in (None, next(pauses)):
            states.append((len(steps), save(accelerator, dataloader)))

    return run(dataloader, pause=pause, **options), states


def samples(steps, epoch):
    return [int(sample) for step in steps if step[0] == epoch for sample in step[2]]


@contextmanager
def no_warnings():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module=r"accelerate\.state_dict")
        warnings.filterwarnings("error", message=r".*dataloader.*", category=UserWarning)
        # torch's own, on a machine with fewer cores than workers.
        warnings.filterwarnings("ignore", message="This DataLoader will create")
        yield


def strictly(function):
    with no_warnings():
        function()
