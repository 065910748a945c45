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
    python benchmarks/state_dict/run.py --engines fsdp2 --models large many --operations get "peer get"

It uses every GPU, or two CPU processes if there is none. The tables go to standard output, progress to standard error.
"""

import argparse
import contextlib
import io
import os
import pickle
import platform
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch


# The tests' harness starts the processes, and knows how to run each engine without a GPU.
sys.path.append(str(Path(__file__).resolve().parents[2] / "tests"))

import bystanders  # noqa: E402
import report  # noqa: E402
import scale  # noqa: E402
from case import run_case  # noqa: E402
from state_dict.harness import NUM_GPUS, launch  # noqa: E402


OURS = ["get", "load"]
PEERS = [*OURS, "peer get", "peer load", "fresh load"]
FLOORS = ["floor", "get out", "sharded out", "copy"]
FILES = ["save", "fresh save", "peer save", "restore", "peer restore", "background save", "peer background save"]
FILES += ["unchecked save", "cold restore", "unchecked cold restore"]
STREAMS = ["stream", "peer stream", "export", "peer export"]
CONVERSIONS = ["convert", "peer convert"]
EVERYTHING = [*PEERS, *FLOORS, *FILES, *STREAMS, *CONVERSIONS]
# What is measured on each model.
MODELS = {
    "large": EVERYTHING,
    "many": [*PEERS, *FLOORS, *FILES, "stream", "peer stream"],
    "few": [*PEERS, *FLOORS, *FILES, *CONVERSIONS],
    "gpt2": [*PEERS, "floor", "get out", *STREAMS],
    "1 GiB tensor": [*PEERS, "stream"],
    "many / 10": OURS,
    "few / 10": OURS,
}
# These take long. One run shows the memory, so there the warm-up is the only sample.
REPEATS = {"gpt2": 3, "1 GiB tensor": 0}
# The most for the operations on files, unless `--operations` names them. torch's take seconds on many tensors.
FILE_REPEATS = {"fsdp2": {"large": 3, "many": 0, "few": 3}, "zero3": {"large": 5, "many": 5, "few": 5}}
CONVERSION_REPEATS = 3


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engines", nargs="+", choices=report.ENGINES, default=list(report.ENGINES))
    parser.add_argument("--models", nargs="+", choices=[*MODELS, "tiny"], default=list(MODELS))
    parser.add_argument("--operations", nargs="+", choices=EVERYTHING, help="measure only these and our get and load")
    parser.add_argument("--processes", type=int, default=NUM_GPUS or 2)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--simulate", nargs="*", type=int, default=[8, 64, 1024], help="process counts to plan for")
    parser.add_argument("--keep", type=Path, help="a file for finished cases, which a later run does not repeat")
    parser.add_argument("--chart", help="where to write a PNG of the get times")
    args = parser.parse_args()
    if 0 < NUM_GPUS < args.processes:
        parser.error(f"{args.processes} processes need a GPU each, and there are {NUM_GPUS}")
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


def main() -> None:
    args = parse_arguments()
    results: report.Results = pickle.loads(args.keep.read_bytes()) if args.keep and args.keep.exists() else {}
    for engine in args.engines:
        for shape in args.models:
            # FSDP1 has only a getter to compare with.
            if (engine, shape) in results or (engine == "fsdp1" and shape not in (*report.MAIN_SHAPES, "tiny")):
                continue
            print(f"Measuring {report.ENGINES[engine]}, {shape}", file=sys.stderr, flush=True)
            names = [*OURS, *args.operations] if args.operations else MODELS.get(shape, EVERYTHING)
            names = [name for name in names if engine != "fsdp1" or name in PEERS]
            repeats = dict.fromkeys(names, REPEATS.get(shape, args.repeats))
            for name in () if args.operations else repeats.keys() & FILES:
                if engine in FILE_REPEATS:
                    repeats[name] = min(args.repeats, FILE_REPEATS[engine].get(shape, args.repeats))
                else:
                    del repeats[name]
            for name in () if args.operations else repeats.keys() & CONVERSIONS:
                repeats[name] = min(args.repeats, CONVERSION_REPEATS)
            with tempfile.TemporaryDirectory() as folder, output_on_failure():
                samples = launch(run_case, args.processes, engine, shape, repeats, folder, timeout=1800)
            results[engine, shape] = samples[0]
            if args.keep:
                args.keep.write_bytes(pickle.dumps(results))

    hardware = f"{NUM_GPUS} x {torch.cuda.get_device_name()}" if NUM_GPUS else f"{os.cpu_count()} CPU cores"
    print(f"{args.processes} processes on {hardware} ({platform.machine()}), torch {torch.__version__}.")
    print("Times are medians, with the least and the most in brackets. The values agreed.\n")
    print(report.tables(results, on_gpu=bool(NUM_GPUS), with_bars=not NUM_GPUS and args.processes == 2))
    plans = {(engine, size): scale.plan(engine, size) for engine in ("fsdp2", "zero3") for size in args.simulate}
    print(report.plan_table(plans))
    if not args.operations and args.simulate:
        print(report.bystander_table(bystanders.import_share(), bystanders.tracking_costs()))
    if args.chart:
        report.chart(results, args.chart)


if __name__ == "__main__":
    main()
