"""Pick a sort of record from an array of them, mostly as a mask."""

from __future__ import annotations

import numpy as np

from allranks.trace.cell import Events
from allranks.trace.records import IN_ORDER, WAITING_KINDS, Flag, Kind, State

_WAITS_FOR_OTHERS = np.isin(range(256), list(set(WAITING_KINDS) - {Kind.LOCAL}))  # by kind


def has_flag(events: Events, flags: int) -> np.ndarray:
    """Which records have any of these `Flag`s."""
    found: np.ndarray = events["flags"] & flags != 0
    return found


def is_open(events: Events) -> np.ndarray:
    """Which records are calls that have neither completed nor failed."""
    over = (events["state"] == State.DONE) | (events["state"] == State.FAILED)
    found: np.ndarray = ~over & (events["kind"] != Kind.MARK)
    return found


def is_ordered(events: Events) -> np.ndarray:
    """Which records are collectives with a fixed place in the order of their group."""
    has_a_place = ~has_flag(events, Flag.BACKGROUND) | (events["tag"] == IN_ORDER)
    found: np.ndarray = (events["kind"] == Kind.COLLECTIVE) & has_a_place
    return found


def is_meeting(events: Events) -> np.ndarray:
    """Which records are calls that all members of their group must make."""
    found: np.ndarray = (events["kind"] == Kind.COLLECTIVE) | (events["kind"] == Kind.BARRIER)
    return found


def is_message(events: Events) -> np.ndarray:
    found: np.ndarray = (events["kind"] == Kind.SEND) | (events["kind"] == Kind.RECEIVE)
    return found


def is_only_matched(events: Events) -> np.ndarray:
    """Which records are probes that have taken a message, whose receive has not begun."""
    is_probe = (events["kind"] == Kind.RECEIVE) & has_flag(events, Flag.MATCHED)
    found: np.ndarray = is_probe & (events["state"] == State.PENDING)
    return found


def is_numbered(events: Events) -> np.ndarray:
    """Which records say which launch of their function, or which call from their line, they are."""
    is_plain_call = (events["kind"] != Kind.MARK) & ~has_flag(events, Flag.UNEVEN)
    found: np.ndarray = is_plain_call & (events["device"] > 0)
    return found


def is_joint_compilation(events: Events) -> np.ndarray:
    """Which records are compilations of a program that spans ranks."""
    found: np.ndarray = (events["kind"] == Kind.COMPILE) & (events["group"] != 0)
    return found


def is_completed_wait(events: Events) -> np.ndarray:
    """Which records are completed calls in which a rank may have waited for another."""
    found: np.ndarray = _WAITS_FOR_OTHERS[events["kind"]] & (events["state"] == State.DONE)
    return found


def is_progress(events: Events) -> np.ndarray:
    """Which records are completed communication. Polling does not count: a probe, or a key that is read again."""
    found: np.ndarray = is_completed_wait(events) & ~has_flag(events, Flag.PEEK)
    return found


def first_of_each(events: Events, *fields: str) -> Events:
    """The first record with each value of these fields, in their order."""
    values = events[fields[0]] if len(fields) == 1 else events[list(fields)]  # a plain array sorts far faster
    _, rows = np.unique(values, return_index=True)
    firsts: Events = events[np.sort(rows)]
    return firsts
