"""Free an engine from a collective that hangs, and make it fit for the next cell."""

from __future__ import annotations

import os
import socket

import psutil

from allranks.protocol import engine
from allranks.rank.probes.jax.private import backends, distributed, locations, versions
from allranks.rank.probes.tracer import Tracer
from allranks.rank.supervised import bootstrap
from allranks.rank.supervised.requests import answers
from allranks.verbose import tolerate


class EngineRecovery:
    """Starts JAX's backend so that it can later be replaced, and answers the requests that mend MPI."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._gloo_ports: set[int] = set()

    # JAX

    def start_backend(self) -> str:
        """Start the backend, and connect it to its peers. Returns a description of this rank's devices."""
        before = _listening_ports()
        devices = bootstrap.start_backend()
        self._gloo_ports = _listening_ports() - before
        recorder = self._tracer.recorder
        recorder.cell, recorder.guarded = 0, False  # what follows belongs to no cell
        bootstrap.make_first_contact()
        return devices

    def break_connections(self) -> None:
        """Shut the gloo connections that this rank has accepted. When each rank does so, all break."""
        for connection in psutil.Process().net_connections("tcp"):
            if connection.status == psutil.CONN_ESTABLISHED and connection.laddr.port in self._gloo_ports:
                with tolerate("break a connection", OSError), socket.socket(fileno=os.dup(connection.fd)) as sock:
                    sock.shutdown(socket.SHUT_RDWR)

    def replace_backend(self, salt: str) -> None:
        """Drop the backend, and start a new one. `salt` sets its programs apart from those of the old."""
        tracer = self._tracer
        assert tracer.launches and tracer.recorder.identity
        tracer.launches.completions.abandon()
        tracer.launches.connected_anew(tracer.recorder.identity.size)
        if tracer.nans:
            tracer.nans.forget_backend()
        backends.drop_backends()
        if versions.pairs_by_source_location("cpu"):
            locations.salt_fingerprints(tracer.patches, salt)
        self.start_backend()

    @answers(engine.ForgetRendezvous)
    def forget_rendezvous(self, request: engine.ForgetRendezvous) -> None:
        distributed.forget_rendezvous()

    # MPI

    @answers(engine.ListCommunicators)
    def list_communicators(self, request: engine.ListCommunicators) -> list[int]:
        if self._tracer.mpi is None:
            return []
        return self._tracer.mpi.communicators()

    @answers(engine.RenewCommunicators)
    def renew_communicators(self, request: engine.RenewCommunicators) -> None:
        if self._tracer.mpi:
            self._tracer.mpi.renew(request.groups, request.voting)

    @answers(engine.ReplayCollective)
    def replay_collective(self, call: engine.ReplayCollective) -> None:
        if self._tracer.mpi:
            self._tracer.mpi.replay(call.group, call.name, call.count, call.root, call.dtype, call.reduction)


def _listening_ports() -> set[int]:
    connections = psutil.Process().net_connections("tcp")
    return {each.laddr.port for each in connections if each.status == psutil.CONN_LISTEN}
