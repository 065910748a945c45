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
Prints the least seconds that `import accelerate` takes from each of several folders, of which the first has the release.

    python importing.py BYTECODE_FOLDER REPEATS FOLDER...

Importing torch and the other libraries takes seconds, and varies by more than the difference that is sought. So the
libraries that the release needs are imported once, and each sample is taken in a child that is forked after that. Any
further library that another folder needs is part of its time.
"""

import importlib
import multiprocessing
import sys
import time


def import_from(folder: str) -> float:
    sys.path.insert(0, folder)
    start = time.perf_counter()
    module = importlib.import_module("accelerate")
    seconds = time.perf_counter() - start
    assert str(module.__file__).startswith(sys.path.pop(0))
    return seconds


def in_child(folder: str) -> float:
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(import_from, (folder,))


def main(bytecode: str, repeats: str, *folders: str) -> None:
    import_from(folders[0])
    for name in [name for name in sys.modules if name.partition(".")[0] == "accelerate"]:
        del sys.modules[name]
    # An installed package has its bytecode. The first turn writes that, whatever the environment says.
    sys.dont_write_bytecode, sys.pycache_prefix = False, bytecode
    turns = [list(map(in_child, folders)) for _ in range(int(repeats) + 1)]
    print(*map(min, zip(*turns[1:])))


if __name__ == "__main__":
    main(*sys.argv[1:])
