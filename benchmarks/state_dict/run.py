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
Measures `get_state_dict` and `load_from_state_dict` beside each engine's own tools, for a model with AdamW.

    python benchmarks/state_dict/run.py
    python benchmarks/state_dict/run.py --engines fsdp2 --models large many --work files

It uses every GPU, or two CPU processes if there is none. The tables go to standard output, progress to standard error.
"""

import argparse
import contextlib
import hashlib
import io
import itertools
import os
import pickle
import platform
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch

import accelerate


# The tests' harness starts the processes, and knows how to run each engine without a GPU.
sys.path.append(str(Path(__file__).resolve().parents[2] / "tests"))

import bystanders  # noqa: E402
import checkpointer  # noqa: E402
import report  # noqa: E402
from case import run_case  # noqa: E402
from state_dict.harness import NUM_GPUS, launch  # noqa: E402


# The operations that are measured together. A restore reads what the save before it has written.
WORK = {
    "whole": ["get", "peer get", "load", "peer load"],
    "local": ["local load", "peer local load"],
    "fresh": ["fresh load"],
    "files": ["save", "peer save", "restore", "watched restore", "peer restore"],
    "snapshot": ["snapshot", "peer snapshot"],
    "growth": [each for name in report.GROWING for each in (name, f"{name} / 10")],
}
# The work on each model. "one" has a single large tensor, and one turn shows the memory that this takes.
MODELS = {
    "large": ["whole", "local", "files", "snapshot"],
    "many": list(WORK),
    "few": ["whole", "growth"],
    "one": ["whole", "fresh"],
    "tiny": list(WORK),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engines", nargs="+", choices=report.ENGINES, default=list(report.ENGINES))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[name for name in MODELS if name != "tiny"])
    # Measuring the `Checkpointer` takes many training steps, which are slow on a CPU, so it has to be asked for.
    work = [*WORK, "bystanders"]
    parser.add_argument("--work", nargs="+", choices=[*work, "checkpointer"], default=work)
    parser.add_argument("--processes", type=int, default=NUM_GPUS or 2)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--stock", type=Path, help="a wheel of Accelerate's release, to compare the import with")
    parser.add_argument(
        "--keep",
        type=Path,
        help="a file for the samples, from which the same command continues until the source changes",
    )
    parser.add_argument("--chart", help="where to write a PNG of the get times")
    args = parser.parse_args()
    if 0 < NUM_GPUS < args.processes:
        parser.error(f"{args.processes} processes need a GPU each, and there are {NUM_GPUS}")
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    return args


@contextlib.contextmanager
def output_on_failure() -> Iterator[None]:
    """What the engines print is noise, unless a process fails."""
    output = io.StringIO()
    try:
        with contextlib.redirect_stdout(output):
            yield
    except Exception:
        print(output.getvalue(), file=sys.stderr)
        raise


def measure(engine: str, shape: str, names: list[str], args: argparse.Namespace) -> report.Samples:
    print(f"Measuring {report.ENGINES[engine]}, {shape}", end="", file=sys.stderr, flush=True)
    start, repeats = time.monotonic(), 0 if shape == "one" else args.repeats
    with tempfile.TemporaryDirectory() as folder, output_on_failure():
        samples = launch(run_case, args.processes, engine, shape, names, repeats, folder, timeout=1800)[0]
    print(f": {time.monotonic() - start:.0f} s", file=sys.stderr)
    return samples


def source_digest() -> str:
    """Changes with any code that a sample depends on."""
    own = [Path(__file__).with_name(f"{name}.py") for name in ("case", "meter", "models", "peers")]
    paths = sorted(Path(accelerate.__file__).parent.rglob("*.py")) + own
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def main() -> None:
    args = parse_arguments()
    # By the source and by all that was asked for, so that only the same run is continued.
    kept = pickle.loads(args.keep.read_bytes()) if args.keep and args.keep.exists() else {}
    results: report.Results = {}
    source = source_digest()
    for engine, shape in itertools.product(args.engines, args.models):
        names = list(dict.fromkeys(name for work in MODELS[shape] if work in args.work for name in WORK[work]))
        if engine == "fsdp1":
            # FSDP1 has only a getter to compare with.
            names = [name for name in names if name in ("get", "peer get")]
        if not names:
            continue
        key = (source, engine, shape, args.processes, args.repeats, *names)
        if key not in kept:
            kept[key] = measure(engine, shape, names, args)
            if args.keep:
                args.keep.write_bytes(pickle.dumps(kept))
        results[engine, shape] = kept[key]

    costs: report.Costs = {}
    if "bystanders" in args.work:
        # These count their best sample, and each is quick, so they get more.
        if args.stock:
            costs[report.IMPORT] = bystanders.import_costs(args.stock, 4 * args.repeats)
        costs |= {f"A batch of {name}": cost for name, cost in bystanders.batch_costs(2 * args.repeats).items()}

    hardware = f"{NUM_GPUS} x {torch.cuda.get_device_name()}" if NUM_GPUS else f"{os.cpu_count()} CPU cores"
    print(f"{args.processes} processes on {hardware} ({platform.machine()}), torch {torch.__version__}.")
    print(
        f"Times are medians of {args.repeats} turns, with the least and the most in brackets. An operation that takes "
        "seconds sits out some turns, but never the first or the last. The values agreed.\n"
    )
    print(report.tables(results, costs, on_gpu=bool(NUM_GPUS)))
    if "checkpointer" in args.work:
        engines = {engine: report.ENGINES[engine] for engine in args.engines if engine != "fsdp1"}
        shapes = [shape for shape in args.models if "snapshot" in MODELS[shape]]
        with output_on_failure():
            table = checkpointer.table(engines, shapes, args.processes, args.repeats)
        print(table)
    if not NUM_GPUS and args.processes == 2:
        print(report.bars(results, costs))
    if args.chart:
        report.chart(results, args.chart)


if __name__ == "__main__":
    main()
