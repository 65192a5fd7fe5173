"""Generates the Python stubs from protos/. With --check, fails if the committed ones differ."""

import re
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

from grpc_tools import protoc

ROOT = Path(__file__).resolve().parent.parent
PROTOS = ROOT / "protos"

# Proto package -> (the Python package of its stubs, that package's folder).
HOMES = {
    "baton.v1": ("baton_client.v1", ROOT / "clients/python/baton_client/v1"),
    "baton.status.v1": ("baton.rpc.stubs", ROOT / "src/baton/rpc/stubs"),
    "baton.internal.v1": ("baton.rpc.stubs", ROOT / "src/baton/rpc/stubs"),
}


def generate() -> dict[Path, str]:
    """The text of every stub, by the path where it belongs."""
    stubs = {}
    with tempfile.TemporaryDirectory() as scratch:
        plugins = Path(sys.executable).parent
        arguments = [
            f"-I{PROTOS}",
            f"-I{files('grpc_tools') / '_proto'}",
            *(f"--plugin={plugins / name}" for name in ("protoc-gen-mypy", "protoc-gen-mypy_grpc")),
            *(f"--{kind}_out={scratch}" for kind in ("python", "grpc_python")),
            *(f"--{kind}_out=quiet:{scratch}" for kind in ("mypy", "mypy_grpc")),
            *sorted(map(str, PROTOS.rglob("*.proto"))),
        ]
        if protoc.main(["protoc", *arguments]):
            sys.exit("protoc failed")
        for package, (_, folder) in HOMES.items():
            stubs[folder / "__init__.py"] = f'"""Stubs of {package}, written by `make generated`."""\n'
            for path in Path(scratch, *package.split(".")).glob("*.py*"):
                stubs[folder / path.name] = rehome(path.read_text())
    return stubs


def rehome(text: str) -> str:
    """protoc names modules after the proto files' paths; point those names at the stubs' real packages."""
    for package, (home, _) in HOMES.items():
        text = re.sub(rf"^from {re.escape(package)} import", f"from {home} import", text, flags=re.MULTILINE)
        text = re.sub(rf"'{re.escape(package)}\.(\w+_pb2)'", rf"'{home}.\1'", text)
    return text


def main() -> None:
    stubs = generate()
    stale = [path for path, text in stubs.items() if not path.exists() or path.read_text() != text]
    orphans = [path for _, folder in HOMES.values() for path in folder.glob("*.py*") if path not in stubs]
    if "--check" in sys.argv and (stale or orphans):
        names = ", ".join(str(path.relative_to(ROOT)) for path in stale + orphans)
        sys.exit(f"These stubs do not match protos/; run `make generated`: {names}")
    for path in stale:
        path.parent.mkdir(exist_ok=True)
        path.write_text(stubs[path])
    for path in orphans:
        path.unlink()


if __name__ == "__main__":
    main()
