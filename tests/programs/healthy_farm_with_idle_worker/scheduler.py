import time
from enum import IntEnum

from mpi4py import MPI


class Tag(IntEnum):
    BLOCK = 1
    DONE = 2
    STOP = 3


class Master:
    def __init__(self, comm):
        self.comm = comm

    def run(self, chains, length):
        status, finished = MPI.Status(), 0
        for chain in range(chains):
            self.comm.send(0, dest=chain + 1, tag=Tag.BLOCK)
        while finished < chains * length:
            if not self.comm.iprobe(source=MPI.ANY_SOURCE, tag=Tag.DONE, status=status):
                time.sleep(0.02)
                continue
            position = self.comm.recv(source=status.source, tag=Tag.DONE)
            finished += 1
            if position < length:
                self.comm.send(position, dest=status.source, tag=Tag.BLOCK)
        for worker in range(1, self.comm.size):
            self.comm.send(None, dest=worker, tag=Tag.STOP)
        return finished


def work(comm):
    status, blocks = MPI.Status(), 0
    while True:
        position = comm.recv(source=0, tag=MPI.ANY_TAG, status=status)
        if status.tag == Tag.STOP:
            return blocks
        time.sleep(0.5)  # one block of sampling
        comm.send(position + 1, dest=0, tag=Tag.DONE)
        blocks += 1
