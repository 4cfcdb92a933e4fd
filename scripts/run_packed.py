"""Unpacks what pack_gpu.py made, and runs a command with it. It needs only Python:

python scripts/run_packed.py python benchmarks/gpu_report.py report.md
"""

import hashlib
import io
import os
import shutil
import sys
import tarfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACK = ROOT / "gpu-pack"
PACKAGES = f"python{sys.version_info.major}.{sys.version_info.minor}"


def unpack(name: str) -> None:
    """Parts may arrive one at a time, so an archive waits until all of its own are here."""
    parts = sorted(PACK.glob(f"{name}.*-of-*"))
    if not parts:
        return
    if len(parts) != (count := int(parts[0].name.rpartition("-")[2])):
        print(f"{PACK} has {len(parts)} of the {count} parts of {name}", file=sys.stderr)
        return
    archive = b"".join(part.read_bytes() for part in parts)
    if not (done := PACK / name / hashlib.sha256(archive).hexdigest()).exists():
        shutil.rmtree(PACK / name, ignore_errors=True)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(PACK / name, filter="data")
        done.touch()


def main(command: list[str]) -> None:
    unpack(PACKAGES)
    unpack("data")
    if not (PACK / PACKAGES).is_dir():
        sys.exit(f"this Python needs all of {PACK / PACKAGES}.*, from scripts/pack_gpu.py")
    folders = [*(ROOT / name for name in ("client", "model", "server", "cli")), PACK / PACKAGES]
    if command:
        path = os.pathsep.join(map(str, folders))
        os.execvpe(command[0], command, os.environ | {"PYTHONPATH": path})


if __name__ == "__main__":
    main(sys.argv[1:])
