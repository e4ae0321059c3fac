"""The real gcsfs against a mock of the few calls of Cloud Storage's JSON API that it makes for us."""

import json
import os
import subprocess
import sys
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest

from allranks.protocol.channel import LOOPBACK
from tests.ranks import ALLRANKS
from tests.recording.jobs import launched, log_of, mpiexec
from tests.store.s3 import without_clouds
from tests.store.test_record import MPI, STALL, record

pytestmark = pytest.mark.slow

CHECKS = """
import allranks, pytest
from allranks.trace.reading.load import load_run
from allranks.trace.storage import locate
from allranks.trace.writing.save import save
from tests.trace import test_storage

test_storage.test_files_are_put_read_in_part_listed_and_deleted(locate("gs://bucket/files"))
test_storage.test_only_the_first_creates_a_file(locate("gs://bucket/files"))
save(load_run(test_storage.STORED / "jax"), "gs://bucket/traces")
assert str(allranks.load("gs://bucket/traces")) == str(allranks.load(test_storage.STORED / "jax"))
with pytest.raises(allranks.AllranksError, match="gs://locked/traces: access is forbidden"):
    allranks.load("gs://locked/traces")
with pytest.raises(allranks.AllranksError, match="gs://misspelt/traces: there is no such bucket"):
    save(load_run(test_storage.STORED / "jax"), "gs://misspelt/traces")
"""


class Handler(BaseHTTPRequestHandler):
    """Serves the bucket `bucket`, and forbids `locked`."""

    def answer(self):
        url = urlsplit(self.path)
        bucket, _, rest = url.path.partition("/b/")[2].partition("/")
        key, query = unquote(rest.removeprefix("o").lstrip("/")), dict(parse_qsl(url.query))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, reply = {"bucket": 200, "locked": 403}.get(bucket, 404), None
        if status == 200:
            status, reply = self.serve(key, query, body)
        if reply is None:
            reply = {"error": {"code": status, "message": "refused"}}
        data = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_DELETE = answer

    def serve(self, key, query, body):
        objects = self.server.objects
        if self.command == "POST":
            return self.upload(query, body)
        if not key:
            return 200, self.listing(query.get("prefix", ""))
        if key not in objects:
            return 404, None
        data, metadata = objects[key]
        if self.command == "DELETE":
            del objects[key]
            return 200, b""
        if query.get("alt") != "media":
            return 200, metadata
        first, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").split("-")
        if int(first) >= len(data):
            return 416, None
        return 206, data[int(first) : int(last or len(data)) + 1]

    def upload(self, query, body):
        _, described, content = body.split(b"\n\n", 2)
        key, data = json.loads(described.partition(b"\n")[0])["name"], content.rpartition(b"\n")[0]
        if query.get("ifGenerationMatch") == "0" and key in self.server.objects:
            return 412, None
        updated = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.000Z")
        metadata = {"name": key, "bucket": "bucket", "size": str(len(data)), "updated": updated}
        self.server.objects[key] = data, metadata
        return 200, metadata

    def listing(self, prefix):
        items, prefixes = [], set()
        for key, (_, metadata) in list(self.server.objects.items()):
            name, slash, _ = key.removeprefix(prefix).partition("/")
            if key.startswith(prefix) and slash:
                prefixes.add(f"{prefix}{name}/")
            elif key.startswith(prefix):
                items.append(metadata)
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(prefixes)}

    def log_message(self, *_):
        pass


@pytest.fixture
def gcs():
    """Points this process, and those that it starts, to the mock. With these, gcsfs asks no other host."""
    with ThreadingHTTPServer((LOOPBACK, 0), Handler) as server:
        server.objects = {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = {
            "STORAGE_EMULATOR_HOST": f"http://{LOOPBACK}:{server.server_port}",
            "FSSPEC_CONFIG_DIR": os.devnull,
            "FSSPEC_GS_TOKEN": "anon",
            "GCSFS_NO_TELEMETRY": "true",
            "NO_GCE_CHECK": "true",
        }
        with mock.patch.dict(os.environ, without_clouds(os.environ) | variables, clear=True):
            yield
        server.shutdown()


def test_a_trace_is_saved_and_loaded_through_gcsfs(gcs, request):
    words = [sys.executable, "-c", CHECKS]
    job = subprocess.run(words, cwd=request.config.rootpath, capture_output=True, text=True, timeout=100)
    assert (job.returncode, job.stderr) == (0, "")


@pytest.mark.exhaustive
def test_a_hang_is_recorded_through_gcsfs(gcs, tmp_path):
    (tmp_path / "job.py").write_text(MPI + STALL)
    (tmp_path / "go").touch()
    with launched(tmp_path, [mpiexec(2) + record("--timeout", 2, "--abort", out="gs://bucket/traces")]) as [job]:
        assert job.wait(100) != 0
    assert log_of(tmp_path).count("(blocked") == 1
    assert "cannot write" not in log_of(tmp_path)
    report = subprocess.run([ALLRANKS, "report", "gs://bucket/traces"], capture_output=True, text=True, timeout=100)
    assert (report.returncode, report.stderr) == (1, "")
    assert "rank 1 stays in host code" in report.stdout
