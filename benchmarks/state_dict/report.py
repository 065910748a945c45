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
"""Turns samples into the tables and the chart of the page on performance, and compares them with their bars."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import median

from meter import Sample


Samples = dict[str, list[Sample]]
# By engine and model, then by operation.
Results = dict[tuple[str, str], Samples]
# By what is measured: the seconds with the fork, and without.
Costs = dict[str, tuple[float, float]]

ENGINES = {"fsdp2": "FSDP2", "fsdp1": "FSDP1", "zero2": "ZeRO-2", "zero3": "ZeRO-3"}
IMPORT = "`import accelerate`, without its libraries"
# The operations that are also measured on a tenth of the model.
GROWING = ("get", "load", "save", "restore")
_CHARTED = ("large", "many", "few")
# What a model has ten times as much of as its tenth.
_GROWN = {"many": "tensors", "few": "bytes", "tiny": "blocks"}

# For 2 CPU processes: how many times as long as an operation of ours another one should take at least.
_LEAST_GAINS = [
    ("fsdp2", "many", "get", "peer get", 45),
    ("fsdp2", "many", "load", "peer load", 20),
    ("zero3", "many", "get", "peer get", 30),
    # DeepSpeed has no load from the main process. Its getters are only a rough yardstick, since they wait for the
    # network where our load waits for Python. The figure is a load of 306 ms beside getters that took 4.5 s.
    ("zero3", "many", "load", "peer get", 14.7),
    *((engine, shape, "save", "peer save", 1) for engine in ("zero2", "zero3") for shape in ("large", "many")),
    *((engine, "many", "restore", "peer restore", 1) for engine in ("zero2", "zero3")),
]
_MOST_OVER_BARE_COPIES = {"large": 1.25, "many": 2}
# The operations under each heading of the table of memory. Ours have a bar.
_OUR_PEAKS = {
    "Get": ["get", "snapshot"],
    "Load": ["load", "fresh load", "local load"],
    "Read and load": ["watched restore"],
}
_PEERS_PEAKS = {"Peer's get": ["peer get"], "Peer's load": ["peer load"]}
_WHOLE_NOTE = """\
The peers are `torch.distributed.checkpoint.state_dict` for FSDP2, FSDP1's own full state dicts, and DeepSpeed's
`safe_get_full_*` and `safe_set_full_*`. DeepSpeed has no load from the main process, so there the benchmark broadcasts each
tensor before it calls the setter. Under ZeRO-2 the setters do not refresh the model's weights.
"""
_SNAPSHOT_NOTE = """\
The bare copies are one `copy_` for each piece of a tensor. On many tensors, that measures the calls and not the bandwidth.
"""
_BARS_NOTE = "Where a load is set against the getters of a peer, the bar is only a rough yardstick.\n"
_MOST_GROWTH = 10
_MOST_MIB = 32
_MOST_IMPORT_MS = 30


def _ratio(samples: Samples, name: str, other: str) -> float:
    return _seconds(samples[name]) / _seconds(samples[other])


def _seconds(samples: Sequence[Sample]) -> float:
    return median(sample.seconds for sample in samples)


def _times(samples: Sequence[Sample]) -> str:
    times = [sample.seconds * 1000 for sample in samples]
    return f"{median(times):,.0f} ({min(times):,.0f}–{max(times):,.0f})" if times[1:] else f"{times[0]:,.0f}"


def _peak_mib(results: Results, engine: str, names: Sequence[str], field: str = "host_peak") -> float | None:
    """The most that any of the operations `names` has taken beyond its result, on any model."""
    cases = [samples for (other, _), samples in results.items() if other == engine]
    peaks = [getattr(sample, field) for samples in cases for name in names for sample in samples.get(name, ())]
    return max(peaks) / 2**20 if peaks else None


def _table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]], note: str = "") -> str:
    lines = [f"| {' | '.join(row)} |" for row in rows]
    if not lines:
        return ""
    parts = [f"### {title}\n", note, f"| {' | '.join(header)} |", "|---" * len(header) + "|", *lines]
    return "\n".join(filter(None, parts)) + "\n"


def _beside_peers(results: Results, title: str, columns: dict[str, tuple[str, str]], note: str = "") -> str:
    """`columns` has the headings of each operation and its peer."""

    def cells(samples: Samples, name: str) -> list[str]:
        peer = f"peer {name}"
        if peer not in samples:
            return [_times(samples[name]) if name in samples else "–", "–", "–"]
        return [_times(samples[name]), _times(samples[peer]), f"{_ratio(samples, peer, name):.1f}x"]

    rows = [
        [ENGINES[engine], shape, *(cell for name in columns for cell in cells(samples, name))]
        for (engine, shape), samples in results.items()
        if any(f"peer {name}" in samples for name in columns) and shape != "one"
    ]
    header = [cell for ours, theirs in columns.values() for cell in (f"{ours}, ms", f"{theirs}, ms", "Gain")]
    return _table(title, ["Engine", "Model", *header], rows, note)


def _snapshots(results: Results) -> str:
    rows = [
        [ENGINES[engine], shape, _times(samples["snapshot"]), _times(samples["peer snapshot"])]
        + [f"{_ratio(samples, 'snapshot', 'peer snapshot'):.2f}x"]
        for (engine, shape), samples in results.items()
        if "snapshot" in samples
    ]
    header = ["Engine", "Model", "Sharded get with `out=`, ms", "Bare copies, ms", "Ours / copies"]
    return _table("How long a snapshot blocks training", header, rows, _SNAPSHOT_NOTE)


def _growths(results: Results, engine: str) -> dict[str, list[float]]:
    """By what has grown: how many times as long each of `GROWING` takes."""
    return {
        _GROWN[shape]: [_ratio(samples, name, f"{name} / 10") for name in GROWING]
        for (other, shape), samples in results.items()
        if other == engine and "get / 10" in samples
    }


def _memory_and_growth(results: Results, on_gpu: bool) -> str:
    units = {"host_peak": "MiB", "device_peak": "GPU MiB"} if on_gpu else {"host_peak": "MiB"}
    rows: dict[str, dict[str, str]] = {}
    for engine in dict.fromkeys(engine for engine, _ in results):
        row = rows[ENGINES[engine]] = {}
        for field, unit in units.items():
            for heading, names in (_OUR_PEAKS | _PEERS_PEAKS).items():
                if (peak := _peak_mib(results, engine, names, field)) is not None:
                    row[f"{heading}, {unit}"] = f"{peak:,.0f}"
        for what, growths in _growths(results, engine).items():
            row[f"Time for 10x the {what}"] = f"{min(growths):.1f}x to {max(growths):.1f}x"
    header = list(dict.fromkeys(heading for row in rows.values() for heading in row))
    cells = [[engine, *(row.get(heading, "–") for heading in header)] for engine, row in rows.items() if row]
    note = "A peak is the highest on any model. The growth is that of a get, a load, a save and a restore.\n"
    return _table("Memory beyond the result, and growth in time", ["Engine", *header], cells, note)


def _bystanders(costs: Costs) -> str:
    def cells(name: str) -> list[str]:
        scale, unit = (1e3, "ms") if name == IMPORT else (1e6, "µs")
        return [name, *(f"{seconds * scale:,.0f} {unit}" for seconds in costs[name])]

    return _table("Programs that never save", ["", "With the fork", "Without"], map(cells, costs))


def tables(results: Results, costs: Costs, on_gpu: bool) -> str:
    whole = {
        "get": ("Get", "Peer"),
        "load": ("Load from the main process", "Broadcast and set"),
        "local load": ("Load on every process", "Setters"),
    }
    files = {"save": ("Sharded get and write", "`save_state`"), "restore": ("Read and load", "`load_state`")}
    parts = [
        _beside_peers(results, "Whole tensors", whole, _WHOLE_NOTE),
        _beside_peers(results, "Files", files),
        _snapshots(results),
        _memory_and_growth(results, on_gpu),
        _bystanders(costs),
    ]
    return "\n".join(filter(None, parts))


def bars(results: Results, costs: Costs) -> str:
    return _table("Bars", ["What", "Measured", "Bar", "Met"], _bars(results, costs), _BARS_NOTE)


def _bars(results: Results, costs: Costs) -> Iterator[list[str]]:
    def at_most(what: str, value: float, bar: float, unit: str) -> list[str]:
        return [what, f"{value:.2f}{unit}", f"at most {bar}{unit}", "yes" if value <= bar else "NO"]

    for engine, shape, name, peer, bar in _LEAST_GAINS:
        if {name, peer} <= (samples := results.get((engine, shape), {})).keys():
            what, gain = f"{ENGINES[engine]}, {shape}: {peer} / {name}", _ratio(samples, peer, name)
            yield [what, f"{gain:.2f}x", f"at least {bar}x", "yes" if gain >= bar else "NO"]
    for (engine, shape), samples in results.items():
        if "snapshot" in samples and shape in _MOST_OVER_BARE_COPIES:
            what, cost = f"{ENGINES[engine]}, {shape}: snapshot / copies", _ratio(samples, "snapshot", "peer snapshot")
            yield at_most(what, cost, _MOST_OVER_BARE_COPIES[shape], "x")
    for engine, label in ENGINES.items():
        if (peak := _peak_mib(results, engine, sum(_OUR_PEAKS.values(), []))) is not None:
            yield at_most(f"{label}: memory beyond the result", peak, _MOST_MIB, " MiB")
        if growths := _growths(results, engine):
            yield at_most(f"{label}: the largest growth", max(map(max, growths.values())), _MOST_GROWTH, "x")
    if IMPORT in costs:
        ours, theirs = costs[IMPORT]
        yield at_most("`import accelerate`, beyond the release", (ours - theirs) * 1000, _MOST_IMPORT_MS, " ms")


def chart(results: Results, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.4), layout="constrained")
    series = {"peer get": ("The engine's own tool", "#8a8f98"), "get": ("get_state_dict", "#2563eb")}
    for axes, shape in zip(figure.subplots(1, len(_CHARTED), sharey=True), _CHARTED):
        engines = [engine for engine in ENGINES if (engine, shape) in results]
        for offset, (name, (label, colour)) in zip((-0.2, 0.2), series.items()):
            times = [_seconds(results[engine, shape][name]) for engine in engines]
            drawn = axes.barh([row + offset for row in range(len(engines))], times, 0.38, label=label, color=colour)
            axes.bar_label(drawn, fmt="%.2f", padding=2, fontsize=8)
        axes.set_yticks(range(len(engines)), [ENGINES[engine] for engine in engines])
        axes.set(title=shape, xlabel="seconds, less is better", ylim=(len(engines) - 0.5, -0.5))
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, dpi=100)
