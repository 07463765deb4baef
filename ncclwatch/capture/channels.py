"""Process groups as the recorder sees them. Each backend of a group is a channel of its own."""

from __future__ import annotations

import time
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch.distributed import distributed_c10d

from ncclwatch.capture.journal import Journal, LiveCall
from ncclwatch.capture.nccl_status import nccl_status_key
from ncclwatch.capture.shortcuts import open_shortcut
from ncclwatch.model.groups import Progress
from ncclwatch.model.ops import NO_PEER, Role
from ncclwatch.trace.members import to_runs
from ncclwatch.trace.notes import Note


class Lane:
    """A numbered run of calls: a channel's collectives, or its traffic one way with one peer."""

    __slots__ = ("count", "latest")

    def __init__(self, count: int = 0) -> None:
        self.count = count
        self.latest: LiveCall | None = None


class Channel:
    """Holds its group weakly and its backend not at all, so that both die when they would."""

    def __init__(self, channel_id: int, group: Any, devices: list[Any], late: bool) -> None:
        self.id = channel_id
        self.group = weakref.ref(group)
        self.device = devices[0]
        self.members = list(distributed_c10d._world.pg_group_ranks.get(group, ()))
        backend, name = self.backend(), "unknown"
        with suppress(RuntimeError):  # a backend need not have a name
            name = backend.name().lower()
        self.status_key = nccl_status_key(backend)
        self.is_nccl = self.status_key is not None
        on_cpu = all(device.type == "cpu" for device in devices)
        self.on_host = not self.is_nccl and (name == "gloo" or on_cpu)
        count = self.backend_count() if late else 0
        self.collectives = Lane(count or 0)
        self.peers: dict[tuple[Role, int], Lane] = {}
        self.note: dict[str, Any] = {
            "name": group.group_name if self.members else f"unregistered-{channel_id}",
            "description": group.group_desc or "undefined",
            "backend": name,
            "members": to_runs(self.members),
            "timeout": self.timeout(),
            "progress": (Progress.HOST if self.on_host else Progress.QUEUE).value,
            "first_seq": count or 0,
            # Gloo's counter includes sends and receives; NCCL's leaves them out.
            "exact_collectives": count == 0 or self.is_nccl,
            "exact_sends": not late or (count == 0 and name == "gloo" and not self.is_nccl),
            "destroyed_at": None,
        }

    def backend(self) -> Any:
        group = self.group()
        backend = group and group._get_backend(self.device)
        return getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL

    def backend_count(self) -> int | None:
        try:
            return int(self.backend()._get_sequence_number_for_group())
        except (AttributeError, RuntimeError):  # not every backend keeps one
            return None

    def timeout(self) -> float | None:
        with suppress(AttributeError, RuntimeError):
            return float(self.backend().options._timeout.total_seconds())
        return None

    def global_rank(self, group_rank: int) -> int:
        return self.members[group_rank] if 0 <= group_rank < len(self.members) else NO_PEER

    def lane(self, role: Role, peer: int) -> Lane:
        return self.peers.get((role, peer)) or self.peers.setdefault((role, peer), Lane())


class Channels:
    def __init__(self, journal: Journal, ids: Iterator[int]) -> None:
        self.journal, self.ids = journal, ids
        self.generation = 0  # which of the job's successive worlds this is
        self.by_group: dict[int, tuple[weakref.ref[Any], dict[str, Channel]]] = {}
        self.incarnations: Counter[tuple[str, str]] = Counter()

    def of(self, group: Any) -> dict[Any, Channel]:
        """By the type of device."""
        known = self.by_group.get(id(group))
        return known[1] if known and known[0]() is group else self._adopt(group)

    def all(self) -> list[Channel]:
        entries = list(self.by_group.values())
        return list(dict.fromkeys(c for _, channels in entries for c in channels.values()))

    def match_world(self, late: bool = False, timeout: float | None = None) -> None:
        """Adopt the groups that torch has gained, and retire those that it has dropped."""
        registered = distributed_c10d._world.pg_group_ranks
        for key, (reference, channels) in list(self.by_group.items()):
            if reference() not in registered and any(c.members for c in channels.values()):
                self._retire(key)
        for group in list(registered):
            known = self.by_group.get(id(group))
            # Ranks outside a new group are given a plain number in its place.
            if hasattr(group, "_device_types") and not (known and known[0]() is group):
                self._adopt(group, late, timeout)
                if not late:
                    open_shortcut(group)

    def refresh(self) -> None:
        """Timeouts can be changed, and groups dropped, without a call that we see."""
        for key, (reference, _) in list(self.by_group.items()):
            if reference() is None:
                self._retire(key)
        for channel in self.all():
            if (timeout := channel.timeout()) not in (None, channel.note["timeout"]):
                channel.note["timeout"] = timeout
                self.journal.notes.put(Note.GROUP, channel.id, channel.note)

    def retire_all(self) -> None:
        for key in list(self.by_group):
            self._retire(key)

    def _adopt(
        self, group: Any, late: bool = False, timeout: float | None = None
    ) -> dict[str, Channel]:
        self._retire(id(group))
        devices_by_backend: dict[Any, list[Any]] = {}
        for device in group._device_types:
            devices_by_backend.setdefault(group._get_backend(device), []).append(device)
        channels: dict[str, Channel] = {}
        for devices in devices_by_backend.values():
            channel = Channel(next(self.ids), group, devices, late)
            note = channel.note
            note["timeout"] = note["timeout"] or timeout
            note["generation"], note["incarnation"] = self.generation, self._incarnation(note)
            self.journal.keep(Note.GROUP, channel.id, note)
            channels |= {device.type: channel for device in devices}
        self.by_group[id(group)] = weakref.ref(group), channels
        return channels

    def _incarnation(self, note: dict[str, Any]) -> int:
        """Counted names are never reused in one world, but a hash of the members can be."""
        if note["name"].isdigit() or not note["members"]:
            return 0
        self.incarnations[note["name"], note["backend"]] += 1
        return self.incarnations[note["name"], note["backend"]]

    def _retire(self, key: int) -> None:
        _, channels = self.by_group.pop(key, (None, dict[str, Channel]()))
        for channel in set(channels.values()):
            channel.note["destroyed_at"] = time.time()
            self.journal.notes.put(Note.GROUP, channel.id, channel.note)
            self.journal.release(Note.GROUP, channel.id)
            for lane in (channel.collectives, *channel.peers.values()):
                lane.latest = None
