"""Where numba's compiled code is kept: in a folder that is named after its sources."""

import ast
import functools
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cache_formats.support.files import user_cache_folder

_ROOT = Path(__file__).parents[2]
_PACKAGES = ("cache_formats", "lookup_cli")
_IMPORT = re.compile(rb"^(?:from [\w.]+ )?import (?:\([^)]*\)|.*)", re.MULTILINE)


@functools.cache
def kernel_folder(module: str) -> Path:
    """Name a folder after all that the module's kernels are built from.

    numba's own key misses a change to an imported helper or constant, and bounds checking.
    """
    digest = hashlib.sha256(os.environb.get(b"NUMBA_BOUNDSCHECK", b""))
    modules = [module]
    for name in modules:
        source, imported = _read_module(name)
        digest.update(source)
        modules += [found for found in imported if found not in modules]
    return user_cache_folder() / "kernels" / digest.hexdigest()[:16]


@functools.cache
def _read_module(name: str) -> tuple[bytes, list[str]]:
    """Return its source, and our modules that it imports. A missing one is an error."""
    path = _ROOT.joinpath(*name.split("."))
    source = (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_bytes()
    # Parsing only the imports is many times as quick.
    statements = ast.parse(b"\n".join(_IMPORT.findall(source))).body
    imported = [found for statement in statements for found in _modules_in(statement)]
    return source, list(dict.fromkeys(name for name in imported if name.startswith(_PACKAGES)))


def _modules_in(statement: Any) -> Iterator[str]:
    for alias in statement.names:
        name = ".".join(filter(None, [getattr(statement, "module", None), alias.name]))
        is_module = _ROOT.joinpath(*name.split(".")).with_suffix(".py").is_file()
        yield name if is_module else getattr(statement, "module", name)
