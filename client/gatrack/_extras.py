"""Saying which extra brings a package that is missing."""

import shlex
import sys
from importlib.util import find_spec

from gatrack.errors import ConfigurationError


def install_command(*extras: str) -> str:
    target = f"gatrack[{','.join(sorted(extras))}]" if extras else "gatrack"
    # This Python's pip takes the installed gatrack, wherever it came from, and adds to it.
    return f'{shlex.quote(sys.executable)} -m pip install "{target}"'


def require(module: str, purpose: str, extra: str) -> None:
    if find_spec(module) is None:
        raise ConfigurationError(f"{purpose} needs {module}; run: {install_command(extra)}")
