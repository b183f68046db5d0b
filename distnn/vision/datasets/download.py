"""Fetching files whose checksums are known."""

import hashlib
import http.client
import shutil
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from tqdm import tqdm

from distnn.serialization.atomic import replacing

_SILENT_SECONDS = 30


def _md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def unpack(source: IO[bytes] | Any, path: Path) -> None:
    """The file appears whole or not at all."""
    with source, replacing(path) as partial, partial.open("wb") as file:
        shutil.copyfileobj(source, file)


def _download_from(url: str, path: Path, md5: str) -> None:
    with urllib.request.urlopen(url, timeout=_SILENT_SECONDS) as response, replacing(path) as partial:
        with partial.open("wb") as file, tqdm.wrapattr(response, "read", response.length, desc=path.name) as source:
            shutil.copyfileobj(source, file)
        if (found := _md5(partial)) != md5:
            raise OSError(f"its MD5 checksum is {found}, not {md5}")


def download(urls: Sequence[str], path: Path, md5: str) -> None:
    """Make `path` a file with this checksum, from the first address that serves one."""
    if path.is_file() and _md5(path) == md5:
        return
    failures = []
    for url in urls:
        try:
            return _download_from(url, path, md5)
        except (OSError, http.client.HTTPException) as error:
            failures.append(f"\n  {url}: {error}")
    raise RuntimeError(f"cannot download {path}:{''.join(failures)}")
