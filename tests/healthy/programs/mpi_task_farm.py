# case: {"runtime": "mpi", "ranks": 3}
"""Modelled on a manager-worker parameter sweep with wildcard receives, tags and retried failures."""

import enum
import time
from collections import deque
from dataclasses import dataclass

from mpi4py import MPI

Tag = enum.IntEnum("Tag", "READY TASK DONE FAILED STOP")
comm = MPI.COMM_WORLD
status = MPI.Status()


@dataclass
class Task:
    number: int
    attempt: int = 0


def manager():
    todo, results, active = deque(Task(n) for n in range(14)), {}, comm.size - 1
    while active:
        message = comm.recv(source=MPI.ANY_SOURCE, tag=MPI.ANY_TAG, status=status)
        if status.tag == Tag.DONE:
            results.update(message)
        elif status.tag == Tag.FAILED:
            task, error = message
            assert isinstance(error, OSError)
            todo.append(Task(task.number, task.attempt + 1))
        if todo:
            comm.send(todo.popleft(), dest=status.source, tag=Tag.TASK)
        else:
            comm.send(None, dest=status.source, tag=Tag.STOP)
            active -= 1
    return sum(results.values())


def worker():
    comm.send(None, dest=0, tag=Tag.READY)
    while task := comm.recv(source=0):
        try:
            time.sleep(0.01 * (task.number % 4))
            if task.number % 5 == 0 and task.attempt == 0:
                raise OSError("input not staged yet")
        except OSError as error:
            comm.send((task, error), dest=0, tag=Tag.FAILED)
        else:
            comm.send({task.number: task.number**2}, dest=0, tag=Tag.DONE)


total = comm.bcast(manager() if comm.rank == 0 else worker())
assert total == 819
print(f"rank {comm.rank} answer {total}\n", end="")
