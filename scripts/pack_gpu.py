"""Packs the packages and the data that an offline GPU machine lacks, for run_packed.py."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from importlib.metadata import Distribution, distribution
from pathlib import Path
from tempfile import TemporaryDirectory

import click
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[1]
PACK = Path("gpu-pack")
EXTRAS = "accurate,cuda,published,train"
TEST_TOOLS = {"hypothesis", "pytest", "pytest-timeout"}
# pip takes only the exact tags that it is given.
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{n}_x86_64" for n in range(5, 29))]
# A rehearsal borrows these, and what they need, in place of installing gigabytes again.
BORROWED = ("torch", "torchvision")
REHEARSAL = [
    "benchmarks/gpu_report.py - --device cpu --batch 4 --seconds 1",
    f"-m gatrack_cli train {PACK}/data/recipe.toml --device cpu --until-step 3",
]
_FILE = click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path)


@click.command(context_settings={"show_default": True})
@click.option("--has", type=_FILE, default="scripts/gpu-machine.txt", help="Its packages.")
@click.option("--python", "version", default="3.12", help="Its release of Python.")
@click.option("--recipe", type=_FILE, default="recipes/fast.toml", help="Whose data to pack.")
@click.option("--no-data", is_flag=True, help="Pack only the packages.")
@click.option("--part-mib", type=click.FloatRange(min=1), default=38, help="The largest part.")
@click.option("--rehearse", is_flag=True, help="Pack for this Python, and run from that on a CPU.")
def main(
    has: Path, version: str, recipe: Path, no_data: bool, part_mib: float, rehearse: bool
) -> None:
    """Replaces the folder gpu-pack. The machine is taken to be x86-64 Linux."""
    pins = re.findall(r"^([\w.-]+)==(\S+)", has.read_text(), re.MULTILINE)
    present = {str(canonicalize_name(name)): release for name, release in pins}
    with TemporaryDirectory(prefix="gatrack-pack-") as folder:
        scratch = Path(folder)
        root = copy_checkout(scratch / "checkout") if rehearse else ROOT
        version = sysconfig.get_python_version() if rehearse else version
        shutil.rmtree(root / PACK, ignore_errors=True)
        (root / PACK).mkdir()
        if not no_data:  # The recipe that is written names its data by this path.
            run(sys.executable, ROOT / "scripts/pack_training.py", recipe, PACK / "data", cwd=root)
            split(root / PACK / "data", "gztar", part_mib)
        install_missing(present, version, root / PACK / f"python{version}", scratch / "resolver")
        split(root / PACK / f"python{version}", "xztar", part_mib)
        if rehearse:
            (root / "data").unlink()
            python = imitate(present, scratch / "machine")
            for arguments in REHEARSAL[: 1 if no_data else None]:
                run(python, "scripts/run_packed.py", python, *arguments.split(), cwd=root)
            click.echo("The rehearsal has passed.")


def install_missing(present: dict[str, str], version: str, target: Path, scratch: Path) -> None:
    """pip resolves among empty stand-ins for the machine's packages, and so keeps those that do.

    What those need in turn is taken to be there, and is not checked against what is packed.
    """
    python, site = new_environment(scratch)
    run(python, "-m", "pip", "install", "--quiet", "pip>=25")
    for name, release in present.items():
        if name != "pip":
            (info := site / f"{name.replace('-', '_')}-{release}.dist-info").mkdir(exist_ok=True)
            (info / "METADATA").write_text(
                f"Metadata-Version: 2.1\nName: {name}\nVersion: {release}"
            )
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    tools = [
        r for r in project["optional-dependencies"]["dev"] if Requirement(r).name in TEST_TOOLS
    ]
    pip = [str(python), "-m", "pip", "install", "--quiet", "--only-binary=:all:"]
    pip += [f"--python-version={version}", *(f"--platform={name}" for name in PLATFORMS)]
    run(*pip, "--dry-run", "--report", scratch / "report.json", f"{ROOT}[{EXTRAS}]", *tools)
    found = [
        each["metadata"] for each in json.loads((scratch / "report.json").read_text())["install"]
    ]
    missing = [f"{each['name']}=={each['version']}" for each in found if each["name"] != "gatrack"]
    click.echo(f"Packing {', '.join(sorted(missing, key=str.lower))}")
    run(*pip, "--no-deps", "--no-compile", "--target", target, *missing)


def split(folder: Path, kind: str, part_mib: float) -> None:
    """Replaces the folder with the parts of its archive."""
    archive = Path(shutil.make_archive(str(folder), kind, folder))
    data, size = archive.read_bytes(), int(part_mib * 2**20)
    archive.unlink()
    shutil.rmtree(folder)
    starts = range(0, len(data), size)
    for number, start in enumerate(starts, 1):
        part = folder.with_name(f"{folder.name}.{number:03}-of-{len(starts):03}")
        click.echo(f"{PACK / part.name}: {part.write_bytes(data[start:][:size]) / 2**20:.1f} MiB")


def copy_checkout(folder: Path) -> Path:
    """What an upload would hold, and a link to the data for as long as it is packed."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    (folder / "data").symlink_to(ROOT / "data")
    return folder


def imitate(present: dict[str, str], folder: Path) -> Path:
    """The Python of an environment that has the machine's packages and no others."""
    python, site = new_environment(folder)
    borrowed: dict[str, Distribution] = {}
    for name in BORROWED:
        _add_with_needs(Requirement(name), borrowed)
    for package in borrowed.values():
        for top in {file.parts[0] for file in package.files or []} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(str(package.locate_file(top)))
    pins = [f"{name}=={release}" for name, release in present.items() if name not in borrowed]
    run(python, "-m", "pip", "install", "--quiet", "--no-compile", *pins)
    return python


def _add_with_needs(wanted: Requirement, found: dict[str, Distribution]) -> None:
    found[canonicalize_name(wanted.name)] = package = distribution(wanted.name)
    for need in map(Requirement, package.requires or []):
        extras = wanted.extras or {""}
        if not need.marker or any(need.marker.evaluate({"extra": extra}) for extra in extras):
            _add_with_needs(need, found)


def new_environment(folder: Path) -> tuple[Path, Path]:
    """Its Python, and its folder of packages."""
    run(sys.executable, "-m", "venv", folder)
    return folder / "bin/python", Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))


def run(*command: str | Path, cwd: Path = ROOT) -> None:
    # A package on the caller's path must not pass for one that the machine has.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    if subprocess.run(command, cwd=cwd, env=environment).returncode:
        raise click.ClickException(f"failed: {' '.join(map(str, command))}")


if __name__ == "__main__":
    main()
