"""Merge the ranks' output into whole, tagged lines."""

import collections
import contextlib
import json
import os
import re
import time
from pathlib import Path
from typing import Any

from distnn_launcher.processes import ERR, OUT
from distnn_launcher.protocol import NOTE_MARK

_DESCRIPTORS = {OUT: 1, ERR: 2}
_SETTLE_SECONDS = 0.05  # `print` writes a line in several pieces
_LONGEST_LINE = 1 << 24
_CRASH_STARTS = (b"Traceback (most recent call last)", b"Fatal Python error")
_INTERRUPT_NOISE = re.compile(rb"\s|Traceback \(|KeyboardInterrupt|Process \S+:$|During handling|Exception ignored")


class Output:
    """On a terminal, rank 0's unfinished line, a progress bar or a prompt, stays below the finished ones."""

    def __init__(self, tag: str, log_dir: Path | None) -> None:
        self._tag, self._log_dir = tag, log_dir
        self._terminals = {kind for kind, descriptor in _DESCRIPTORS.items() if os.isatty(descriptor)}
        self._unfinished: dict[tuple[int, int], bytes] = collections.defaultdict(bytes)
        self._tails: dict[int, collections.deque[bytes]] = collections.defaultdict(
            lambda: collections.deque(maxlen=200)
        )
        self._shown, self._shown_kind, self._changed = b"", ERR, 0.0
        self._open: int | None = None  # the stream, not a terminal, on which rank 0's progress bar is the last thing
        self.is_interrupted = False  # then tracebacks say nothing new
        self.is_closed = False  # the reader has gone, as `head` does

    def columns(self) -> int:
        """The width of the terminal, or 0 if standard error is none."""
        return os.get_terminal_size(2).columns or 80 if ERR in self._terminals else 0

    def feed(self, rank: int, kind: int, data: bytes) -> list[dict[str, Any]]:
        """Returns the notes for the launcher that were among the lines."""
        notes, lines = [], []
        *finished, rest = (self._unfinished[rank, kind] + data).split(b"\n")
        for line in finished:
            text, mark, note = line.partition(NOTE_MARK)
            if mark:
                with contextlib.suppress(ValueError):
                    notes.append(json.loads(note))
            if text or not mark:
                lines.append(text)
        if len(rest) > _LONGEST_LINE:
            lines, rest = [*lines, rest], b""
        # What a carriage return has overwritten need not be kept.
        self._unfinished[rank, kind] = rest[max(0, rest.rfind(b"\r", 0, -1)) :] if kind in self._terminals else rest
        self._print(rank, kind, lines)
        if rank == 0 and kind not in self._terminals and b"\r" in rest and NOTE_MARK[:1] not in rest:
            self.log(rank, self._unfinished.pop((rank, kind)))
            self._write(kind, rest, continues=True)
            self._open = kind
        if rank == 0 and not self._changed:
            self._changed = time.monotonic()
        return notes

    def _print(self, rank: int, kind: int, lines: list[bytes]) -> None:
        if not lines:
            return
        self.log(rank, b"".join(line + b"\n" for line in lines))
        if kind == ERR:
            self._tails[rank].extend(lines)
            lines = [line for line in lines if not (self.is_interrupted and _INTERRUPT_NOISE.match(line or b" "))]
        if rank >= 0 and (self._tag == "all" or (self._tag == "others" and rank)):
            lines = [b"[rank %d] %s" % (rank, line.rstrip(b"\r").rpartition(b"\r")[2]) for line in lines]
        self._write(kind, b"".join(line + b"\n" for line in lines), continues=rank == 0 and self._tag != "all")

    def log(self, rank: int, data: bytes) -> None:
        if self._log_dir and rank >= 0:
            with open(self._log_dir / f"rank{rank}.log", "ab") as file:
                file.write(data)

    def _write(self, kind: int, data: bytes, continues: bool = False) -> None:
        open_kind, self._open = self._open, None
        if open_kind is not None and not (continues and kind == open_kind):
            self._write(open_kind, b"\n")
        if self._shown and kind in self._terminals:
            data, self._shown, self._changed = b"\r\x1b[K" + data, b"", self._changed or time.monotonic()
        try:
            with open(_DESCRIPTORS[kind], "wb", closefd=False) as stream:
                stream.write(data)
        except OSError:
            self.is_closed = True

    def refresh(self) -> None:
        """Show rank 0's unfinished line, if it has changed."""
        if not self._changed or time.monotonic() - self._changed < _SETTLE_SECONDS:
            return
        kind = next((kind for kind in sorted(self._terminals) if self._unfinished[0, kind].strip()), ERR)
        line = self._unfinished[0, kind].partition(NOTE_MARK)[0] if kind in self._terminals else b""
        if line != self._shown:
            self._write(kind, line)
        self._shown, self._changed = line, 0

    def flush(self) -> None:
        """Print the lines that will now never be finished."""
        for (rank, kind), rest in self._unfinished.items():
            self._print(rank, kind, [rest] if rest.strip() else [])
        self._unfinished.clear()
        self._write(ERR, b"")

    def say(self, text: str) -> None:
        self._write(ERR, f"distnn: {text}\n".encode(errors="replace"))

    def last_words(self, rank: int, has_crashed: bool) -> str:
        """A rank's last traceback. Failing that, unless it `has_crashed`, its last few lines."""
        lines = list(self._tails.pop(rank, ()))
        starts = [index for index, line in enumerate(lines) if line.startswith(_CRASH_STARTS[has_crashed])]
        chosen = lines[starts[-1] :] if starts else [] if has_crashed else lines[-5:]
        return b"\n".join(line for line in chosen if not line.startswith(b"Extension modules")).decode(errors="replace")
