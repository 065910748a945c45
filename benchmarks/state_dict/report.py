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
"""Turns samples into Markdown tables and a chart."""

from collections.abc import Iterable, Sequence
from statistics import median

from meter import Sample
from scale import Plan


# By engine and shape, then by operation.
Results = dict[tuple[str, str], dict[str, list[Sample]]]

ENGINES = {"fsdp2": "FSDP2", "fsdp1": "FSDP1", "zero2": "ZeRO-2", "zero3": "ZeRO-3"}
MAIN_SHAPES = ("large", "many", "few")
# The peer's time over ours that 2 CPU processes should reach.
_GET_BARS = {"large": 4, "many": 20, "few": 1.3}
BARS = {
    **{(engine, shape, "get"): bar for engine in ("fsdp2", "zero2", "zero3") for shape, bar in _GET_BARS.items()},
    **{("fsdp2", shape, "load"): bar for shape, bar in {"large": 2.5, "many": 12, "few": 1}.items()},
    **{
        (engine, shape, name): 1
        for engine in ("fsdp2", "zero3")
        for shape in MAIN_SHAPES
        for name in ("save", "restore")
    },
    **{(engine, "large", "stream"): 2 for engine in ("fsdp2", "zero3")},
    **{(engine, shape, "convert"): 3 for engine in ("zero2", "zero3") for shape in MAIN_SHAPES},
    **{(engine, "many", "stream"): 10 for engine in ("fsdp2", "zero3")},
}
# For a save in the background: each peer's operation, its name, and the bar.
BLOCKING_BARS = [("peer background save", "`dcp.async_save`", 2), ("peer save", "`save_state`", 3)]
# The most that a sharded snapshot may take, over bare copies.
SHARDED_BARS = {"large": 1.5}
# The most that a save, or a load from a cold disk, may take over the same without checksums.
CHECKSUM_BAR = 1.15
# The operations whose peaks are shown, with their headings.
_WHOLE_PEAKS = {
    "get": "Get",
    "peer get": "Peer's get",
    "load": "Load",
    "fresh load": "Load, no slots yet",
    "peer load": "Peer's load",
}
_STREAM_PEAKS = {"stream": "Stream", "export": "`save_model`", "peer export": "Stock `save_model`"}


def _seconds(samples: Sequence[Sample]) -> float:
    return median(sample.seconds for sample in samples)


def _spread(samples: Sequence[Sample]) -> str:
    times = [sample.seconds * 1000 for sample in samples]
    return f"{median(times):,.0f} ({min(times):,.0f}–{max(times):,.0f})"


def _table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([f"### {title}\n", f"| {' | '.join(header)} |", "|---" * len(header) + "|", *lines, ""]) * bool(
        lines
    )


def _against_peer(results: Results, name: str, title: str, with_bars: bool) -> str:
    variant, name = name, name.removeprefix("fresh ")
    with_bars = with_bars and any(operation == name for _, _, operation in BARS)
    rows = []
    for (engine, shape), samples in results.items():
        if variant in samples and f"peer {name}" in samples and shape != "1 GiB tensor":
            ours, theirs = samples[variant], samples[f"peer {name}"]
            ratio, bar = _seconds(theirs) / _seconds(ours), BARS.get((engine, shape, name))
            verdict = "" if bar is None else _verdict(bar, ratio >= bar)
            rows.append(
                [ENGINES[engine], shape, _spread(ours), _spread(theirs), f"{ratio:.1f}x", *[verdict] * with_bars]
            )
    return _table(title, ["Engine", "Model", "Ours, ms", "Peer, ms", "Peer / ours", *["Bar"] * with_bars], rows)


def _blocking(results: Results, with_bars: bool) -> str:
    rows = []
    for (engine, shape), samples in results.items():
        for name, peer, bar in BLOCKING_BARS:
            if "background save" in samples and name in samples:
                ours, theirs = samples["background save"], samples[name]
                ratio = _seconds(theirs) / _seconds(ours)
                cells = [_spread(ours), _spread(theirs), f"{ratio:.1f}x", *[_verdict(bar, ratio >= bar)] * with_bars]
                rows.append([ENGINES[engine], shape, peer, *cells])
    header = ["Engine", "Model", "Peer", "Ours, ms", "Peer, ms", "Peer / ours", *["Bar"] * with_bars]
    return _table("How long a save in the background blocks training", header, rows)


def _against_floor(results: Results) -> str:
    rows = [
        [ENGINES[engine], shape, *_beside(samples["get"], samples["floor"]), _spread(samples["get out"])]
        for (engine, shape), samples in results.items()
        if "floor" in samples and "get out" in samples
    ]
    header = ["Engine", "Model", "Ours, ms", "Floor, ms", "Ours / floor", "Ours with `out=`, ms"]
    return _table("A get against the floor", header, rows)


def _against_copies(results: Results, with_bars: bool) -> str:
    rows = []
    for (engine, shape), samples in results.items():
        if "sharded out" in samples and "copy" in samples:
            ours, copy, bar = samples["sharded out"], samples["copy"], SHARDED_BARS.get(shape)
            verdict = "" if bar is None else _verdict(bar, _seconds(ours) <= bar * _seconds(copy))
            rows.append([ENGINES[engine], shape, *_beside(ours, copy), *[verdict] * with_bars])
    header = ["Engine", "Model", "Ours, ms", "Copy, ms", "Ours / copy", *["Bar"] * with_bars]
    return _table("A sharded snapshot with `out=` against bare copies", header, rows)


def _checksums(results: Results, with_bars: bool) -> str:
    rows = []
    for (engine, shape), samples in results.items():
        for name in ("save", "cold restore"):
            if name in samples and f"unchecked {name}" in samples:
                ours, unchecked = samples[name], samples[f"unchecked {name}"]
                verdict = _verdict(CHECKSUM_BAR, _seconds(ours) <= CHECKSUM_BAR * _seconds(unchecked))
                rows.append([ENGINES[engine], shape, name, *_beside(ours, unchecked), *[verdict] * with_bars])
    header = ["Engine", "Model", "Operation", "With, ms", "Without, ms", "With / without", *["Bar"] * with_bars]
    return _table("What checksums cost", header, rows)


def _beside(ours: Sequence[Sample], floor: Sequence[Sample]) -> list[str]:
    return [_spread(ours), _spread(floor), f"{_seconds(ours) / _seconds(floor):.2f}x"]


def _verdict(bar: float, met: bool) -> str:
    return f"{bar}x, {'met' if met else 'MISSED'}"


def _memory(results: Results, field: str, title: str, columns: dict[str, str]) -> str:
    def peak(samples: Sequence[Sample]) -> str:
        return f"{max(getattr(sample, field) for sample in samples) / 2**20:,.0f}"

    rows = [
        [ENGINES[engine], shape, *(peak(samples[name]) if name in samples else "–" for name in columns)]
        for (engine, shape), samples in results.items()
        if ("stream" if "stream" in columns else "peer get") in samples
    ]
    return _table(title, ["Engine", "Model", *columns.values()], rows)


def _growth(results: Results) -> str:
    rows = [
        [
            ENGINES[engine],
            what,
            *(f"{_seconds(big[name]) / _seconds(small[name]):.1f}x" for name in ("get", "load")),
        ]
        for engine in ENGINES
        for shape, what in (("few", "bytes"), ("many", "tensors"))
        if (big := results.get((engine, shape))) and (small := results.get((engine, f"{shape} / 10")))
    ]
    return _table("Growth", ["Engine", "10 times the", "Get", "Load"], rows)


def tables(results: Results, on_gpu: bool, with_bars: bool) -> str:
    parts = [
        _against_peer(results, "get", "Getting whole tensors", with_bars),
        _against_peer(results, "load", "Loading whole tensors", with_bars),
        _against_peer(results, "save", "Saving to files with `out=`, against `save_state`", with_bars),
        _against_peer(results, "fresh save", "Saving to files without `out=`, against `save_state`", with_bars),
        _against_peer(results, "restore", "Loading from files, against `load_state`", with_bars),
        _against_peer(results, "convert", "Loading DeepSpeed's files, against `ds_to_universal.py`", with_bars),
        _blocking(results, with_bars),
        _checksums(results, with_bars),
        _against_floor(results),
        _against_copies(results, with_bars),
        _against_peer(results, "stream", "Streaming the weights to all processes", with_bars),
        _memory(results, "host_peak", "Peak host memory beyond the result, in MiB", _WHOLE_PEAKS),
        _memory(results, "device_peak", "Peak device memory beyond the result, in MiB", _WHOLE_PEAKS) * on_gpu,
        _memory(results, "host_peak", "Peak host memory of streaming, in MiB", _STREAM_PEAKS),
        _memory(results, "device_peak", "Peak device memory of streaming, in MiB", _STREAM_PEAKS) * on_gpu,
        _growth(results),
    ]
    return "\n".join(filter(None, parts))


def plan_table(plans: dict[tuple[str, int], Plan]) -> str:
    header = ["Engine", "Processes", "Main, s", "Main, KiB", "Sender, ms", "Sender, KiB", "Messages"]
    header += ["Longest round, MiB", "Most pairs"]
    rows = [
        [ENGINES[engine], f"{size:,}", f"{plan.main_seconds:.2f}", f"{plan.main_bytes >> 10:,}"]
        + [f"{plan.sender_seconds * 1000:.0f}", f"{plan.sender_bytes >> 10:,}", f"{plan.messages:,}"]
        + [f"{plan.round_bytes >> 20:,}", f"{plan.pairs:,}"]
        for (engine, size), plan in plans.items()
    ]
    return _table("Planning for a 70B Llama", header, rows)


def bystander_table(imports: tuple[float, float], tracking: dict[str, tuple[float, float]]) -> str:
    rows = [
        ["`import accelerate`, ms", *(f"{seconds * 1e3:,.0f}" for seconds in imports)],
        *([f"{name}, µs", *(f"{seconds * 1e6:,.0f}" for seconds in costs)] for name, costs in tracking.items()),
    ]
    return _table("Programs that never save", ["", "In all", "Of which the fork adds"], rows)


def chart(results: Results, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.4), layout="constrained")
    series = {"peer get": ("The engine's own tool", "#8a8f98"), "get": ("get_state_dict", "#2563eb")}
    for axes, shape in zip(figure.subplots(1, len(MAIN_SHAPES), sharey=True), MAIN_SHAPES):
        engines = [engine for engine in ENGINES if (engine, shape) in results]
        for offset, (name, (label, colour)) in zip((-0.2, 0.2), series.items()):
            times = [_seconds(results[engine, shape][name]) for engine in engines]
            bars = axes.barh([row + offset for row in range(len(engines))], times, 0.38, label=label, color=colour)
            axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
        axes.set_yticks(range(len(engines)), [ENGINES[engine] for engine in engines])
        axes.set(title=shape, xlabel="seconds, less is better", ylim=(len(engines) - 0.5, -0.5))
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, dpi=100)
