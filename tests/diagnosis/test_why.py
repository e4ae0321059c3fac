"""The condition that sent ranks different ways, and the values that it read, on real ranks."""

import sys

import pytest

import allranks

pytestmark = [pytest.mark.slow, pytest.mark.cluster(3)]

SEES_RETURNS = sys.version_info >= (3, 12)


def block(report):
    """The block's lines, with single spaces and without the cell's name."""
    paragraphs = (part for part in str(report).split("\n\n") if part.startswith(("  They ", "  These variables")))
    lines = next(paragraphs, "").replace(f"{report.site.file}:", "line ").splitlines()
    return [" ".join(line.split()) for line in lines]


PROGRAMS = {
    "an if": (
        """
for step in range(8):
    x.sum()
    elapsed, every = step * (7.75 if rank == 2 else 7.25), 30.0
    if elapsed > every:
        x.max()
""",
        [
            "They diverge at line 5 if elapsed > every:",
            "elapsed 29.0 on ranks 0-1, 31.0 on rank 2",
            "every 30.0 on all",
        ],
    ),
    "a loop's range": (
        """
loader = list(range(100 - (rank == 1)))
for index, batch in enumerate(loader):
    x.sum()
""",
        [
            "They diverge at line 3 for index, batch in enumerate(loader):",
            "loader length 100 on ranks 0,2, length 99 on rank 1",
        ],
    ),
    "a break on a device's value": (
        """
for step in range(5):
    x.sum()
    loss = jnp.float32(2.0 ** -(step + (rank == 0)))
    if float(loss) < 0.1:
        break
""",
        ["They diverge at line 5 if float(loss) < 0.1:", "loss 0.0625 on rank 0, 0.125 on ranks 1-2"],
    ),
    "a continue in a method, two frames above the call": (
        """
class Trainer:
    def step(self):
        x.sum()
    def fit(self):
        self.mode, self.counts = "skip", {"bad": int(rank == 1)}
        for epoch in range(1):
            if self.mode == "skip" and self.counts["bad"]:
                continue
            self.step()
        x.max()
Trainer().fit()
""",
        [
            'They diverge at line 8 if self.mode == "skip" and self.counts["bad"]:',
            "self.mode 'skip' on all",
            "self.counts['bad'] 0 on ranks 0,2, 1 on rank 1",
        ],
    ),
    "the inner of two conditions, where a side has moved on": (
        """
for step in range(8):
    x.sum()
    if step == 4:
        if jax.process_index() == 0 and step:
            x.max()
""",
        [
            "They may diverge at line 5 if jax.process_index() == 0 and step:",
            "jax.process_index() 0 on rank 0, 1 on rank 1, 2 on rank 2",
            "step 4 on rank 0, 5 on ranks 1-2 (ranks 1-2 have moved on since)",
        ],
    ),
    "an arm that assigns to what its condition reads": (
        """
best = 1.0
for epoch in range(2):
    x.sum()
    loss = 0.5 + (rank == 2)
    if loss < best:
        best = loss
        x.max()
""",
        [
            "They diverge at line 6 if loss < best:",
            "loss 0.5 on ranks 0-1, 1.5 on rank 2",
            "best 0.5 on ranks 0-1, 1.0 on rank 2 (ranks 0-1 have moved on since)",
        ],
    ),
    "a loop inside a condition that all have passed": (
        """
count = 3 - (rank == 1)
if os.getcwd():
    for _ in iter(range(count)):
        x.sum()
""",
        ["They may diverge at line 4 for _ in iter(range(count)):", "count 3 on ranks 0,2, 2 on rank 1"],
    ),
    "a later continue that has nothing to do with it": (
        """
for step in range(2):
    width = 3 + (rank == 0)
    spread(np.ones(width)).reshape(3, -1).sum(0)
    if rank != 0:
        continue
""",
        ["These variables differ:", "width 4 on rank 0, 3 on ranks 1-2"],
    ),
    "a list that the loop empties": (
        """
queue = [(2, 3)] * (2 + (rank > 0))
while queue:
    queue.pop()
    x.sum()
""",
        ["They may diverge at line 3 while queue:", "queue length 0 on all (ranks 1-2 have moved on since)"],
    ),
    "a function that is left through a finally which communicates too": (
        """
def write(count):
    x.sum()
    if count > 0:
        x.max()
    x.min()
try:
    write(2 * (rank < 2))
finally:
    x.sum()
""",
        ["They diverge at line 4 if count > 0:", "count 2 on ranks 0-1, 0 on rank 2"],
    ),
    "no condition, but a scalar": (
        """
secret, width = f"token {rank == 2}", 3 + (rank == 2)
spread(np.ones(width)).reshape(3, -1).sum(0)
""",
        ["These variables differ:", "width 3 on ranks 0-1, 4 on rank 2"],
    ),
    "strings that no literal of the condition equals": (
        """
mode, key = ["warm", "cold", "fast"][rank], "-".join(["token"] * 2) + " "
if key and mode == "fast":
    x.sum()
""",
        [
            'They diverge at line 3 if key and mode == "fast":',
            "key a string of 12 characters on all",
            "mode a string of 4 characters (version 1) on rank 0, a string of 4 characters (version 2) on rank 1, "
            "'fast' on rank 2",
        ],
    ),
    "clocks, which always differ": (
        """
began = [time.time()].pop() if rank == 2 else 0.5
took, width = 0.0, 3 + (rank == 2)
if rank == 2:
    tick = time.perf_counter()
    took += time.perf_counter() - tick
spread(np.ones(width)).reshape(3, -1).sum(0)
""",
        ["These variables differ:", "width 3 on ranks 0-1, 4 on rank 2"],
    ),
    "nothing that can be read": ("if globals()['rank'] == 1: x.sum()", []),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_verdict_says_why_and_so_does_its_saved_trace(ranks, name, tmp_path):
    source, expected = PROGRAMS[name]
    report = ranks.run(source)
    assert block(report) == expected, str(report)
    assert all(line.split()[-1] in report._repr_html_() for line in expected[1:])
    saved = ranks.session.save(tmp_path)
    assert str(allranks.load(saved)) == str(report)
    assert b"token " not in b"".join(path.read_bytes() for path in saved.glob("*/status.jsonl"))


def test_a_rank_that_has_returned_from_its_function_is_read_as_it_was_then(ranks):
    report = ranks.run("""
def main():
    batches = np.ones((4 - (rank == 2), 100), np.float32)
    for batch in batches:
        x.sum()
main()
""")
    third = ", f32[3,100] on rank 2" if SEES_RETURNS else "; not readable on rank 2"
    assert block(report)[1:] == [f"batches f32[4,100] on ranks 0-1{third}"], str(report)


def test_reading_runs_none_of_the_users_code_and_keeps_nothing_alive(ranks):
    report = ranks.run("""
import weakref
touched = []
class Loader:
    def __init__(self, count): self.count, self.data = count, np.ones(1000)
    def __iter__(self): return iter(range(self.count))
    def __len__(self): touched.append("len")
    def __repr__(self): touched.append("repr")
    def __getattr__(self, name): touched.append(name)
def warm_up():
    global data
    loader = Loader(1)
    data = weakref.ref(loader.data)
    x.sum()
warm_up()
freed = data() is None
loader = Loader(2 + (rank > 0))
for batch in loader:
    x.sum()
""")
    assert block(report)[1] == "loader.count 2 on rank 0, 3 on ranks 1-2", str(report)
    assert ranks.pull("touched, freed") == ([], True)


def test_a_rank_that_is_stuck_without_the_guard_is_read_too(ranks):
    ranks.healthy("total = jax.jit(jnp.sum)")
    report = ranks.run("def report(due):\n    if due:\n        float(total(x))\nreport(rank == 1)", guard=False)
    assert block(report) == ["They diverge at line 2 if due:", "due True on rank 1; not readable on ranks 0,2"]
