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
"""Takes out of a module the lines that need another module, for the patches that come before that one is added."""

import ast
from collections.abc import Iterator
from importlib.util import resolve_name


def without(source: str, package: str, absent: set[str]) -> str:
    """
    `source`, from a file of `package`, less its imports of the `absent` modules and the statements that use what they
    import. A block that this leaves empty goes too.
    """
    module = ast.parse(source)
    imports = [node for node in ast.walk(module) if isinstance(node, ast.ImportFrom) and _needs(node, package, absent)]
    names = {alias.asname or alias.name for node in imports for alias in node.names}
    lines = source.splitlines(keepends=True)
    for node in _doomed(module.body, imports, names):
        start = node.lineno - 1
        while lines[start - 1].lstrip().startswith("#"):
            start -= 1
        lines[start : node.end_lineno] = [""] * ((node.end_lineno or node.lineno) - start)
    return "".join(lines)


def _needs(node: ast.ImportFrom, package: str, absent: set[str]) -> bool:
    origin = resolve_name("." * node.level + (node.module or ""), package)
    return origin in absent or any(f"{origin}.{alias.name}" in absent for alias in node.names)


def _doomed(block: list[ast.stmt], imports: list[ast.ImportFrom], names: set[str]) -> Iterator[ast.stmt]:
    for node in block:
        body = getattr(node, "body", [])
        inside = list(_doomed(body, imports, names))
        head = getattr(node, "test", None) if body else node
        uses = head is not None and any(isinstance(part, ast.Name) and part.id in names for part in ast.walk(head))
        if node in imports or uses or (body and inside == body):
            yield node
        else:
            yield from inside
            yield from _doomed(getattr(node, "orelse", []), imports, names)
