import pytest

from allranks.diagnosis.verdict import diagnose
from allranks.readers.logs.reader import read_logs


@pytest.fixture
def read(tmp_path):
    """Takes the contents of each file, as bytes, text or lines."""

    def read(*contents):
        paths = [tmp_path / f"job.{index}.log" for index in range(len(contents))]
        for path, content in zip(paths, contents):
            if isinstance(content, list):
                content = "".join(f"{line}\n" for line in content)
            if isinstance(content, str):
                content = content.encode()
            path.write_bytes(content)
        return read_logs(paths)

    return read


def outcome(cell):
    verdict = diagnose(cell)
    culprits = verdict.findings[0].culprits if verdict.findings else ()
    return verdict.cause, list(culprits)
