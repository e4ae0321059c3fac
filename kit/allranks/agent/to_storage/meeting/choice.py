"""Choose the meeting place, and change it as the rank joins its job and more is known of its folder."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Mapping

from allranks.agent.to_storage.meeting.folder import FolderMeeting
from allranks.agent.to_storage.meeting.key_values import KeyValueStorage
from allranks.agent.to_storage.meeting.place import MeetingPlace
from allranks.agent.to_storage.meeting.roll_call import PollingPace, RollCallMeeting
from allranks.agent.to_storage.meeting.sharing import OtherFolders, count_ranks
from allranks.agent.to_storage.milestones import Milestones
from allranks.agent.to_storage.placement import RankPlace
from allranks.agent.to_storage.trace_copy import TraceCopy
from allranks.protocol.channel import Channel
from allranks.protocol.key_values import MEETING_FOLDER
from allranks.protocol.rank import StartRecording
from allranks.trace.entries.startup import JAX_INIT
from allranks.trace.records import digest
from allranks.trace.storage.interface import Location
from allranks.verbose import tolerate

_POLLS_PER_SECOND = 250  # of all agents together, which process 0 has to serve
_SLOWEST_SECONDS = 60.0  # between two looks at a bucket, or for a folder's other ranks
_ARRIVAL_SECONDS = 1.0  # in which the agents of ranks that have joined together make their folders
_BUCKET_SECONDS = 5.0  # between two looks at a bucket, once the job seems to hang


class Meetings:
    """One agent's meeting places. Any thread may use it, and only the methods that look for something can be slow."""

    def __init__(
        self, options: StartRecording, fds: Mapping[str, int], milestones: Milestones, copy: TraceCopy
    ) -> None:
        self._options, self._fds, self._milestones, self._copy = options, fds, milestones, copy
        self._other_folders = OtherFolders(options.launch, options.out)
        self._key_values: KeyValueStorage | None = None
        if options.key_values is not None:
            self._key_values = KeyValueStorage(Channel.inherited(options.key_values))
        self._choosing = threading.Lock()
        self._place: RankPlace | None = None
        self._at_place: MeetingPlace | None = None
        self._in_key_values: RollCallMeeting | None = None
        self._placed_at = self._looked_at = -math.inf
        self._joined_at = math.inf
        self._has_awaited_peers = False

    def current(self) -> MeetingPlace | None:
        """The place to meet in now. None before the trace has a folder, and while it may yet prove shared."""
        with self._choosing:
            place = self._copy.place
            if place and place != self._place:
                self._place, self._at_place = place, self._meeting_at(place)
                self._placed_at = time.monotonic()
            if self.is_folder_shared:
                return self._at_place
            if self._in_key_values is None:
                self._in_key_values = self._meeting_in_key_values()
            if self._in_key_values and self._awaits_peers:
                return None
            return self._in_key_values or self._at_place

    @property
    def _awaits_peers(self) -> bool:
        """Whether the folder may yet prove shared. If it met in JAX's store first, a job could tell a finding twice."""
        return self._copy.is_in_place and not (self._has_awaited_peers or self._copy.warning)

    @property
    def is_folder_shared(self) -> bool:
        """Whether one folder is known to hold the present traces of all ranks."""
        return isinstance(self._at_place, FolderMeeting) and not self._at_place.unseen

    def is_first_to_say(self, text: str) -> bool:
        """Whether no other agent is known to say this about the storage. Only the key-value store can tell."""
        meeting = self.current()
        if meeting is None or meeting is self._at_place:
            return True
        return meeting.board.claim(f"said-{digest(text):016x}")

    def _meeting_at(self, place: RankPlace) -> MeetingPlace:
        if place.folder.storage.changes_in_place:
            return FolderMeeting(place)
        timeout = self._options.timeout
        running = min(max(timeout / 5, 1.0), _SLOWEST_SECONDS)
        pace = PollingPace(running, min(running, _BUCKET_SECONDS), timeout, young=2.0)
        return self._roll_call(place.folder, place.rank, place.size, pace)

    def _meeting_in_key_values(self) -> RollCallMeeting | None:
        identity, join = self._milestones.identity, self._milestones.joins.get(JAX_INIT)
        if self._key_values is None or identity is None or identity.size == 1:
            return None
        # A rank that MPI has numbered may be in a smaller job of JAX, which the other ranks do not reach.
        spans_all_ranks = join is not None and join.state == "done" and join.size == identity.size
        if not (identity.run or spans_all_ranks):
            return None
        seconds = max(1.0, identity.size / _POLLS_PER_SECOND)
        pace = PollingPace(seconds, seconds, self._options.timeout)
        return self._roll_call(Location(self._key_values, MEETING_FOLDER), identity.rank, identity.size, pace)

    def _roll_call(self, folder: Location, rank: int, size: int, pace: PollingPace) -> RollCallMeeting:
        return RollCallMeeting(folder, rank, size, self._fds, pace, self._own_folder)

    def _own_folder(self) -> Location | None:
        return self._place.folder if self._place else None

    # Whether the others can see our rank

    @property
    def can_call_all(self) -> bool:
        """Whether the agents meet by roll call, and this one takes part."""
        meeting = self.current()
        return isinstance(meeting, RollCallMeeting) and meeting.is_in_reach

    def is_seen_by_all(self) -> bool:
        """Whether our rank's trace lies with all others. Just after it has joined, this waits a moment for those."""
        self.count_peers()
        while isinstance(self._at_place, FolderMeeting) and self._at_place.unseen:
            if time.monotonic() - self._placed_at > _ARRIVAL_SECONDS:
                break
            time.sleep(_ARRIVAL_SECONDS / 10)
            self.count_peers()
        return self.is_folder_shared and not self._copy.error

    def ranks_out_of_sight(self, size: int) -> int:
        """Count the recorded ranks that this agent cannot hear of. Returns 0 while any that it hears of is at work."""
        meeting = self.current()
        if not isinstance(meeting, FolderMeeting):
            return 0 if self.can_call_all else size - 1
        if meeting.is_one_of_several and meeting.has_job_halted(None, self._options.timeout):
            return meeting.unseen
        return 0

    # Whether the folder is shared

    def look_for_peers(self) -> None:
        """See whether the folder is shared, ever less often. Call this often, and from one thread only."""
        now = time.monotonic()
        is_due = now - self._looked_at >= min((now - self._placed_at) / 2, _SLOWEST_SECONDS)
        identity = self._milestones.identity
        if identity is None:
            return
        self._joined_at = min(self._joined_at, now)
        if self.is_folder_shared:
            self._leave_key_values()
        elif not self._has_awaited_peers and now - self._joined_at >= _ARRIVAL_SECONDS:
            self.count_peers()
            self._has_awaited_peers = True
        elif is_due:
            self._looked_at = now
            self.count_peers(may_list=identity.rank == 0)

    def count_peers(self, *, may_list: bool = True) -> None:
        """See now whether the folder is shared."""
        self.current()
        meeting = self._at_place
        if isinstance(meeting, FolderMeeting) and meeting.unseen:
            expected = self._expected_size(meeting.place)
            unseen = max(0, expected - count_ranks(meeting.place, expected, may_list=may_list))
            meeting.unseen = min(meeting.unseen, unseen)

    def look_for_other_folders(self) -> None:
        """See why the folder lacks some ranks, if it does. That is for a job which is about to be judged."""
        self.count_peers()
        meeting = self.current()
        if isinstance(meeting, FolderMeeting) and meeting.unseen and not meeting.has_other_folders:
            size, join = self._expected_size(meeting.place), self._milestones.joins.get(JAX_INIT)
            meeting.has_other_folders = self._other_folders.are_likely(size, join)

    def _expected_size(self, place: RankPlace) -> int:
        launcher = self._options.launcher
        if launcher and launcher.is_exact and not self._milestones.identity:
            return launcher.size  # the program may be waiting for more than were started
        return place.size

    def _leave_key_values(self) -> None:
        if self._key_values is None:
            return
        key_values, self._key_values = self._key_values, None
        if self._in_key_values:
            with tolerate("leave the key-value store", OSError):
                self._in_key_values.leave()
        key_values.close()
