"""Where the nodes of a job leave messages for each other: its output folder, or its store.

A board has numbered rounds, and topics that hold messages. Any of its calls may block, or raise
`OSError`.
"""

import json
import os
import pickle
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ncclwatch.trace.spool import STORE_ADDRESS, Spool, replace_file

BOARD_FOLDER = ".exchange"


class Board(Protocol):
    def latest_round(self) -> int: ...

    def claim(self, number: int) -> bool:
        """Open that round. Of all who try, one succeeds."""

    def post(self, topic: str, message: bytes) -> None: ...

    def news(self, topic: str) -> list[bytes]:
        """The messages that this board has not returned before."""

    def clear(self, topic: str) -> None: ...

    def close(self) -> None: ...


class Address(NamedTuple):
    run: str
    folder: Path
    store: tuple[str, int] | None

    @classmethod
    def of(cls, spool: Spool) -> "Address | None":
        """None until the ranks have agreed on a run."""
        run, store = spool.get("run"), json.loads(spool.get(STORE_ADDRESS) or "null")
        return cls(run, spool.run_folder, store) if run else None


def open_board(address: Address, world_size: int) -> Board | None:
    """Every node saves at its start, so a folder that holds every rank is shared."""
    with suppress(OSError):
        names = {name.partition("-")[0] for name in os.listdir(address.folder)}
        if all(f"rank{rank}" in names for rank in range(world_size)):
            return FolderBoard(address.folder / BOARD_FOLDER)
    return address.store and StoreBoard(*address.store, f"ncclwatch/{address.run}")


def remove_board(address: Address) -> None:
    shutil.rmtree(address.folder / BOARD_FOLDER, ignore_errors=True)


class FolderBoard:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.seen: set[Path] = set()

    def latest_round(self) -> int:
        return max((int(name) for name in _names(self.folder) if name.isdecimal()), default=0)

    def claim(self, number: int) -> bool:
        try:
            (self.folder / str(number)).mkdir(parents=True)
        except FileExistsError:
            return False
        with suppress(OSError):
            (self.folder / str(number - 1)).rmdir()
        return True

    def post(self, topic: str, message: bytes) -> None:
        (self.folder / topic).mkdir(parents=True, exist_ok=True)
        replace_file(self.folder / topic / os.urandom(8).hex(), message)

    def news(self, topic: str) -> list[bytes]:
        paths = {self.folder / topic / name for name in _names(self.folder / topic)} - self.seen
        self.seen |= paths
        return [path.read_bytes() for path in paths]

    def clear(self, topic: str) -> None:
        shutil.rmtree(self.folder / topic, ignore_errors=True)

    def close(self) -> None:
        pass


def _names(folder: Path) -> list[str]:
    return [name for name in os.listdir(folder) if name[0] != "."] if folder.is_dir() else []


class StoreBoard:
    """torch's own client, in a helper process, since importing torch would bloat the sidecar."""

    def __init__(self, host: str, port: int, prefix: str) -> None:
        self.helper = subprocess.Popen(
            [sys.executable, "-m", f"{__package__}.store_helper", host, str(port), prefix],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
        )
        self.seen: dict[str, int] = {}

    def latest_round(self) -> int:
        return int(self._ask("get", "round")) if self._ask("check", ["round"]) else 0

    def claim(self, number: int) -> bool:
        if is_first := self._ask("add", f"claims/{number}", 1) == 1:
            self._ask("set", "round", str(number))
        return bool(is_first)

    def post(self, topic: str, message: bytes) -> None:
        self._ask("set", f"{topic}/{self._ask('add', topic, 1)}", message)

    def news(self, topic: str) -> list[bytes]:
        messages = []
        # `get` would wait for a key that is not there.
        while self._ask("check", [key := f"{topic}/{self.seen.get(topic, 0) + 1}"]):
            messages.append(self._ask("get", key))
            self.seen[topic] = self.seen.get(topic, 0) + 1
        return messages

    def clear(self, topic: str) -> None:
        for number in range(self._ask("add", topic, 0)):
            self._ask("delete_key", f"{topic}/{number + 1}")
        self._ask("delete_key", topic)

    def close(self) -> None:
        self.helper.kill()
        with suppress(OSError):
            self.helper.communicate()

    def _ask(self, method: str, *arguments: object) -> Any:
        assert self.helper.stdin is not None and self.helper.stdout is not None
        pickle.dump((method, arguments), self.helper.stdin)
        self.helper.stdin.flush()
        try:
            return pickle.load(self.helper.stdout)
        except (EOFError, pickle.UnpicklingError):
            raise OSError("the job's store does not answer") from None
