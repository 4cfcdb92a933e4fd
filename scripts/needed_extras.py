"""Prints the extras that `./run` installs for a command line, or `none`."""

import ast
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "cli"))

from gatrack_cli.extras import extras_for

PLAIN_MODULES = {*sys.stdlib_module_names, "gatrack", "av", "cv2", "grpc", "numpy", "PIL"}


def needed(program: str, *arguments: str) -> set[str]:
    if program == "gatrack":
        return extras_for(arguments)
    if program in ("python", "python3") and arguments and is_plain(Path(arguments[0])):
        return extras_for(["serve"])  # It may start a local server.
    return {"dev"}


def is_plain(program: Path) -> bool:
    """Whether it surely needs nothing beyond the SDK and the default model."""
    try:
        nodes = list(ast.walk(ast.parse(program.read_bytes()))) if program.is_file() else []
    except (OSError, SyntaxError, ValueError):
        return False
    modules = [name.name for node in nodes if isinstance(node, ast.Import) for name in node.names]
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            modules += [f"{node.module}.{name.name}" for name in node.names]
    keywords = {node.arg for node in nodes if isinstance(node, ast.keyword)}
    texts = {node.value for node in nodes if isinstance(node, ast.Constant)}
    return (
        bool(nodes)
        and not texts & {"accurate", "cuda"}
        and {module.partition(".")[0] for module in modules} <= PLAIN_MODULES
        and not any(module.startswith("gatrack.integrations") for module in modules)
        and not keywords & {"model", "device", None}  # None stands for **settings.
    )


if __name__ == "__main__":
    print(*sorted(needed(*sys.argv[1:])) or ["none"])
