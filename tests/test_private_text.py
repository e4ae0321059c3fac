"""Made-up secrets, planted wherever the kit reads a user's values, are in nothing that it writes."""

import json
import re

import pytest

from allranks.frontends.cli.destinations import Destinations
from allranks.trace.packing import unpack

pytestmark = pytest.mark.slow

# The programs take both from the environment, since a trace holds their source.
TOKEN, PASSWORD = "hf_madeUpToken0123456789", "opensesame"
SECRETS = re.compile(f"madeUpToken|{PASSWORD}")
ENVIRONMENT = {"A_TOKEN": TOKEN, "A_PASSWORD": PASSWORD}

SETUP = """
import dataclasses, enum, os, pathlib, types
token, password = os.environ["A_TOKEN"], os.environ["A_PASSWORD"]
class Login:
    def __repr__(self): return password
@dataclasses.dataclass(frozen=True)
class Config:
    steps: int
    password: str = password
    path: object = pathlib.Path(password)
    choice: object = enum.Enum("Choice", {"FIRST": password}).FIRST
    others: tuple = (password.encode(), Login(), frozenset([password]), np.str_(password))
"""
# The runtime, the cause, what the verdict must still tell, and the program.
PROGRAMS = {
    "conditions": ("jax", "absent", "password +a string of 10 characters on all", """
config, data, table = Config(1), password.encode(), types.SimpleNamespace(**{token: rank})
if password and data and config.password[1:] and config.choice and table and rank == 0:
    x.sum()
"""),
    "static arguments": ("jax", "none", r"static argument c was Config\(steps=3, password=<10 characters>", """
f = jax.jit(lambda x, c, word: x + c.steps, static_argnums=(1, 2))
for steps in range(5):
    f(1.0, Config(steps), password + "!" * steps)
"""),
    "the keys of a function's arguments": ("jax", "none", r"argument tree\[<24 characters #\w+>\] was", """
f = jax.jit(lambda x, tree: {token: tree[token].sum() + x.sum()})
for size in range(1, 6):
    with jax.named_scope(password):
        f(x, {token: np.ones(size)})
"""),
    "the key of an operand": ("jax", "absent", r"tree\[<24 characters #\w+>\]", """
tree = {token: x + 1}
del x
if rank == 0:
    tree[token].sum()
"""),
    "the key of an input that differs": ("jax", "values", r"tree\[<24 characters #\w+>\]", """
jax.jit(lambda x, tree: (x * tree[token]).sum())(x, {token: np.full(1, rank + 1.0)})
"""),
    "the key of a variable whose copies differ": ("jax", "values", r"tree\[<24 characters #\w+>\]", """
tree = {token: jax.make_array_from_callback((2,), whole, lambda _: np.full(2, rank + 1.0))}
"""),
    "the key of a NaN": ("jax", "nan", r"tree\[<24 characters #\w+>\]", """
jax.jit(lambda tree: tree[token] + 1)({token: np.full(2, np.nan)})
"""),
    "the metadata of a program": ("jax", "program", r"multiply|constant", """
from jax.experimental.xla_metadata import set_xla_metadata
def f(x):
    with set_xla_metadata(note=token):
        return (x * (rank + 2)).sum()
jax.jit(f)(x)
"""),
    "the name of a thread": ("mpi", "blocked", r"<24 characters #\w+>", """
import threading
done = threading.Event()
def wait():
    done.wait()
threading.Thread(target=wait, name=token, daemon=True).start()
try:
    if rank == 0:
        wait()
    comm.Barrier()
finally:
    done.set()
"""),
    "the fields of records": ("mpi", "absent", r"records +\[\(<24 characters", """
records = np.zeros(1, [(token, "i4")])
if records is not None and rank == 0:
    comm.Barrier()
"""),
    "the key-value store": ("jax", "absent", "wait for key <10 characters", """
client.key_value_set(f"{token}/{rank}", password)
client.blocking_key_value_get(f"{token}/0", 60_000)
if rank == 0:
    client.blocking_key_value_get(password, 60_000)
"""),
    "settings": ("jax", "program", r"jax_hlo_source_file_canonicalization_regex is <10 characters", """
flags = os.environ["XLA_FLAGS"]
os.environ["XLA_FLAGS"] += f" --xla_dump_to=/{password}"
jax.config.update("jax_hlo_source_file_canonicalization_regex", password if rank == 0 else None)
try:
    jax.jit(lambda x: (x * (rank + 2)).sum())(x)
finally:
    os.environ["XLA_FLAGS"] = flags
    jax.config.update("jax_hlo_source_file_canonicalization_regex", None)
"""),
    "variables that are left out of step": ("jax", "absent", "word", """
word, table, config, login, words = "", {}, None, None, []
if rank == 0:
    word, table, config, login, words = password, {token: password}, Config(1), Login(), np.array([password])
    x.sum()
"""),
    "objects that MPI sends": ("mpi", "mismatch", r"tree\[<24 characters #\w+>\]", """
tree = {token: np.ones(2 + rank)}
comm.bcast(password), comm.allgather(Config(1).path)
comm.Allreduce(MPI.IN_PLACE, tree[token])
"""),
}  # fmt: skip


def all_text(folder):
    """Of every file, and of the programs that a trace holds packed."""
    for file in filter(lambda path: path.is_file(), folder.rglob("*")):
        text = file.read_text(errors="replace")
        yield file.name, text
        for entry in map(json.loads, text.splitlines()) if file.name == "tables.jsonl" else ():
            if entry["entry"] == "operation":
                yield "a program", "\n".join([*unpack(entry.get("text", "")), *unpack(entry.get("locations", ""))])


def on_its_ranks(name):
    runtime = PROGRAMS[name][0]
    return pytest.param(name, marks=pytest.mark.cluster(2, runtime, env=ENVIRONMENT))


@pytest.mark.parametrize("name", [on_its_ranks(name) for name in PROGRAMS])
def test_no_secret_reaches_a_verdict_a_trace_or_an_export(ranks, name, tmp_path):
    _, cause, told, source = PROGRAMS[name]
    ranks.healthy(SETUP)
    report = ranks.run(source, timeout=2 if name.endswith(("store", "thread")) else 60, nans=cause == "nan")
    assert report.cause == cause, str(report)
    assert re.search(told, str(report)), str(report)

    ranks.session.save(tmp_path / "trace")
    Destinations(**{flag: str(tmp_path / flag) for flag in ("json", "html", "perfetto")}).write_files(report)
    tables = [report.events, report.shapes, report.comms]
    shown = [str(report), report._repr_html_(), *(table.to_csv() for table in tables)]
    texts = [*all_text(tmp_path), *(("the report", text) for text in shown)]
    leaks = [(where, text[max(0, m.start() - 80) : m.end()]) for where, text in texts for m in SECRETS.finditer(text)]
    assert leaks == []
