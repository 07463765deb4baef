"""A job at one moment: where every rank stood, and what each waited for."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property

from ncclwatch.diagnosis.alignment import Parts, counts_alike
from ncclwatch.diagnosis.call_waits import call_waits
from ncclwatch.diagnosis.positions import Positions
from ncclwatch.diagnosis.setup_waits import setup_waits
from ncclwatch.diagnosis.standing import Standing
from ncclwatch.model.job import Job
from ncclwatch.model.lanes import LaneKey
from ncclwatch.model.thresholds import PROOF_SECONDS


class Scene:
    def __init__(
        self,
        job: Job,
        offsets: dict[str, float],
        moments: Mapping[int, float] | None,
        replay: bool = False,
    ) -> None:
        """A rank with no entry in `moments` is taken as it was last seen."""
        self.job = job
        self.everyone = {
            number: Standing(rank, offsets[rank.host], (moments or {}).get(number))
            for number, rank in job.ranks.items()
        }
        # Without a complete record a rank's position is unknown, and it could look behind.
        self.standings = {
            number: standing
            for number, standing in self.everyone.items()
            if standing.rank.recording_ended is None and not standing.rank.damaged_records
            if standing.rank.is_placed
        }
        self.positions = Positions(self.standings, replay)
        self.waits = [*call_waits(self.positions), *setup_waits(self.standings, job.world_size)]

    @cached_property
    def comparable_lanes(self) -> dict[LaneKey, Parts]:
        """Those whose numbers are sure to mean the same on every member."""
        lanes: dict[LaneKey, Parts] = defaultdict(dict)
        for standing in self.everyone.values():
            for key, lane in standing.lanes.items():
                lanes[key][standing] = lane
        return {k: parts for k, parts in lanes.items() if len(parts) > 1 and counts_alike(k, parts)}

    @property
    def has_idle_queues(self) -> bool:
        """Whether every rank has stopped making calls, with device work not known to be over."""
        living = [standing for standing in self.standings.values() if not standing.dead]
        still = all(s.idle_seconds >= PROOF_SECONDS for s in living)
        return still and any(standing.open_queues > 1 for standing in living)
