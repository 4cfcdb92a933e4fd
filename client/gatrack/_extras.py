"""Saying which extra brings a package that is missing."""

import shlex
import sys
from importlib.util import find_spec

from gatrack.errors import ConfigurationError


def require(module: str, purpose: str, extra: str) -> None:
    if find_spec(module) is None:
        # This Python's pip takes the installed gatrack, wherever it came from, and adds to it.
        pip = f"{shlex.quote(sys.executable)} -m pip"
        raise ConfigurationError(f'{purpose} needs {module}; run: {pip} install "gatrack[{extra}]"')
