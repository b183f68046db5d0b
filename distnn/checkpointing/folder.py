"""Checkpoints on disk: a folder a step, holding a file a rank and the manifest, which commits them."""

import contextlib
import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

from distnn.serialization.atomic import replacing

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
_OWN_FILE = re.compile(r"rank-\d+-\w+\.pt|manifest\.json|\.(rank-|manifest).*\.partial")

Manifest = dict[str, Any]


class DamagedCheckpointError(Exception):
    pass


def folder_for(root: Path, step: int) -> Path:
    return root / f"step-{step:08d}"


def file_for(folder: Path, rank: int, token: str) -> Path:
    """Each save has a token of its own, so saving a step again leaves its first checkpoint whole until the commit."""
    return folder / f"rank-{rank}-{token}.pt"


def steps_in(root: Path) -> list[int]:
    """Newest first, committed or not."""
    numbers = {int(found[1]) for path in root.glob("step-*") if (found := re.fullmatch(r"step-(\d+)", path.name))}
    return sorted((step for step in numbers if folder_for(root, step).is_dir()), reverse=True)


def is_committed(folder: Path) -> bool:
    return (folder / MANIFEST).exists()


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def describe_file(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        return {"name": path.name, "bytes": file.tell(), "sha256": digest}


def check_file(folder: Path, expected: dict[str, Any]) -> None:
    name = expected["name"]
    try:
        found = describe_file(folder / name)
    except OSError as error:
        raise DamagedCheckpointError(f"{name} cannot be read ({error.strerror})") from None
    if found["bytes"] != expected["bytes"]:
        raise DamagedCheckpointError(f"{name} has {found['bytes']} bytes, not {expected['bytes']}")
    if found != expected:
        raise DamagedCheckpointError(f"{name} does not match its checksum")


def _digest(manifest: Manifest) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def commit(folder: Path, contents: Manifest) -> None:
    for entry in contents["files"]:
        if not (folder / entry["name"]).exists():
            raise RuntimeError(f"rank 0 cannot see {folder / entry['name']}: all ranks must share this folder")
    manifest = {"format": "distnn checkpoint", "version": FORMAT_VERSION, **contents}
    flush(folder)
    with replacing(folder / MANIFEST) as path:
        path.write_text(json.dumps(manifest | {"sha256": _digest(manifest)}))
        flush(path)
    flush(folder)
    flush(folder.parent)


def read_manifest(folder: Path) -> Manifest:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise DamagedCheckpointError(f"{MANIFEST} cannot be read ({error})") from None
    if not isinstance(manifest, dict) or manifest.pop("sha256", None) != _digest(manifest):
        raise DamagedCheckpointError(f"{MANIFEST} does not match its checksum")
    if manifest["version"] != FORMAT_VERSION:
        raise RuntimeError(
            f"{folder} has format version {manifest['version']}, but this distnn reads only version {FORMAT_VERSION}; "
            "upgrade distnn"
        )
    return manifest


def remove(folder: Path) -> None:
    """The manifest goes first, so that an interruption leaves no checkpoint that looks whole. Users' files stay."""
    (folder if folder.is_symlink() else folder / MANIFEST).unlink(missing_ok=True)
    remove_unlisted(folder)


def remove_unlisted(folder: Path) -> None:
    """Remove what failed or repeated saves have left. Behind a link, the files are another run's."""
    if folder.is_symlink():
        return
    listed = set()
    if is_committed(folder):
        try:
            listed = {MANIFEST, *(entry["name"] for entry in read_manifest(folder)["files"])}
        except DamagedCheckpointError:
            return
    for path in list(folder.glob("*")):
        if _OWN_FILE.fullmatch(path.name) and path.name not in listed:
            path.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # unless it is empty
        folder.rmdir()
