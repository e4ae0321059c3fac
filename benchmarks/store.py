"""What recording into an object store costs, and how long a report from one takes.

The server is `rclone serve s3`. A relay before it counts the requests, and delays each as a cloud's round trip would.
"""

import asyncio
import json
import os
import random
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path
from unittest import mock

from allranks.agent.to_storage import trace_copy
from allranks.protocol.channel import LOOPBACK, free_port
from allranks.trace import layout
from allranks.trace.entries.process import Message
from allranks.trace.records import CAPACITY
from allranks.trace.storage import locate
from allranks.trace.storage.interface import Location
from allranks.trace.storage.mounted import MountedBucket
from allranks.trace.tables import Source
from allranks.trace.writing import live
from allranks.trace.writing.save import save_rank
from benchmarks import scale
from tests.store.live import CopiedRank
from tests.store.s3 import BUCKET, HOW_TO_GET_RCLONE, S3Server, find_rclone

SIZE, CULPRIT = 1024, 601
ROUND_TRIP = 0.02
METHODS = (b"GET ", b"PUT ", b"HEAD ", b"DELETE ", b"POST ")


class Relay:
    """Passes connections on to a port. It takes a packet that begins with a method of HTTP for a request."""

    def __init__(self, target):
        self.target, self.port = target, free_port(LOOPBACK)
        self.delay = 0.0
        self.requests, self.bytes = Counter(), Counter()
        loop = asyncio.new_event_loop()
        loop.run_until_complete(asyncio.start_server(self._serve, LOOPBACK, self.port))
        threading.Thread(target=loop.run_forever, daemon=True).start()

    def reset(self):
        self.requests.clear()
        self.bytes.clear()

    async def _serve(self, reader, writer):
        their_reader, their_writer = await asyncio.open_connection(LOOPBACK, self.target)
        both = self._pass(reader, their_writer, "up"), self._pass(their_reader, writer, "down")
        await asyncio.gather(*both, return_exceptions=True)

    async def _pass(self, reader, writer, direction):
        while data := await reader.read(1 << 18):
            self.bytes[direction] += len(data)
            if direction == "up" and data.startswith(METHODS):
                method, path, _ = data.split(b" ", 2)
                self.requests["LIST" if b"list-type" in path else method.decode()] += 1
                await asyncio.sleep(self.delay)
            writer.write(data)
        writer.close()


class JobClock:
    """Stands in for the module `time`, so that an hour of a job passes in seconds."""

    def __init__(self):
        self.now, self.step = time.time(), 0.0

    def time(self):
        return self.now

    monotonic = time

    def time_ns(self):
        """The time of a record. Each is a little after the last."""
        self.now += self.step * random.uniform(0.9, 1.1)
        return int(self.now * 1e9)


def main():
    rclone = find_rclone()
    if rclone is None:
        print(f"skipped: it {HOW_TO_GET_RCLONE}")
        return
    with tempfile.TemporaryDirectory() as scratch:
        server = S3Server(rclone, Path(scratch, "s3"))
        traces = {fault: write_traces(server, Path(scratch), fault) for fault in ("mismatch", "early divergence")}
        server.start()
        try:
            relay = Relay(server.port)
            with mock.patch.dict(os.environ, server.environment(relay.port), clear=True):
                for rate in (2, 50, 1100):
                    measure_recording(relay, rate)
                relay.delay = ROUND_TRIP
                for fault, (folder, url) in traces.items():
                    measure_report(relay, fault, folder, url)
        finally:
            server.stop()


def measure_recording(relay, rate):
    """One rank's first hour, and an hour after its ring has wrapped and its journal has grown for a long time."""
    clock = JobClock()
    clock.step = 0.5 / rate  # a call has two times
    with (
        mock.patch.object(trace_copy, "time", clock),
        mock.patch.object(live, "time_ns", clock.time_ns),
        mock.patch.object(trace_copy.BucketCopy, "_keep_writing"),
    ):
        rank = CopiedRank(f"{BUCKET}/recorded")
        rank.tables.add(Source("model.py", Path(trace_copy.__file__).read_text() * 4))

        def run(minutes):
            for _ in range(minutes):
                rank.call(60 * rate)
                rank.flush()
                rank.copy._try_to_write(last=False)
            assert not rank.copy.error, rank.copy.error

        print(f"recording one rank at {rate:,} calls a second, for an hour")
        for age in ("young", "old"):
            relay.reset()
            run(60)
            folder = rank.copy.place.rank_folder
            requests = ", ".join(f"{count} {method}" for method, count in sorted(relay.requests.items()))
            print(f"    {age}: {requests}; {relay.bytes['up'] / 1e6:.1f} MB sent; {count_objects(folder)} objects")
            rank.call(2 * CAPACITY)
            for number in range(20_000):
                rank.status.add(Message(number, random.randbytes(50).hex()))
            run(1)


def count_objects(folder):
    listing = folder.list()
    return len(listing.files) + sum(count_objects(folder / name) for name in listing.folders)


def write_traces(server, scratch, fault):
    """Store a trace as a folder, and in the server's bucket. Ranks that did the same share files, by hard links."""
    name = fault.replace(" ", "-")
    folder, in_bucket = scratch / name, server.folder / "bucket" / name
    files = {rank: scale.files_of(fault, rank == CULPRIT, SIZE) for rank in (0, CULPRIT)}
    for path, run in ((folder, locate(folder)), (in_bucket, Location(MountedBucket(str(in_bucket))))):
        layout.write_manifest(run, SIZE)
        for rank in files:
            save_rank(run, rank, files[rank])
        usual = [file.relative_to(path / "rank-0") for file in (path / "rank-0").rglob("*") if file.is_file()]
        for rank in set(range(SIZE)) - files.keys():
            for file in usual:
                link = path / f"rank-{rank}" / file
                link.parent.mkdir(parents=True, exist_ok=True)
                os.link(path / "rank-0" / file, link)
    return folder, f"{BUCKET}/{name}"


def measure_report(relay, fault, folder, url):
    print(f"allranks report: {fault}, {SIZE:,} ranks with two full rings each")
    result = folder.with_suffix(".json")
    relay.reset()
    texts = []
    for title, address in (("a local folder", folder), (f"S3, {ROUND_TRIP * 1e3:.0f} ms away", url)):
        text, _, _ = scale.measure(title, ["-m", "allranks", "report", address, "--json", result])
        assert json.loads(result.read_text())["culprits"] == [CULPRIT], text
        texts.append(text)
    assert texts[0] == texts[1]
    print(f"    {relay.requests.total():,} requests, {relay.bytes['down'] / 1e6:.0f} MB received")
