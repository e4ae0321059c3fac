"""Calls that repeat take a short way through the probe, and keep their lines, names and checks."""

import pytest

from allranks.rank.probes.callsite.streaks import NAMED_CALLS
from allranks.trace.records import Flag
from tests.mpi.test_calls import calls

pytestmark = [pytest.mark.slow, pytest.mark.cluster(3, "mpi")]


@pytest.fixture
def ranks(ranks):
    ranks.healthy("right, left = (rank + 1) % size, (rank - 1) % size")
    return ranks


def test_a_known_call_runs_only_a_few_functions_of_ours_however_deep_its_stack(ranks):
    ranks.healthy(f"""
import sys
def functions_in(step, depth):
    if depth: return functions_in(step, depth - 1)
    for _ in range({NAMED_CALLS} + 2):
        called = []
        sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_name))
        step()
        sys.setprofile(None)
    return called
data = np.ones(2)
for step, most in [
    (lambda: comm.Allreduce(MPI.IN_PLACE, [data, MPI.DOUBLE]), 8), (lambda: comm.allreduce(1), 8),
    (lambda: comm.Iprobe(), 1), (lambda: comm.improbe(), 2),
]:
    called = functions_in(step, 30)
    assert len(called) <= most, called
""")


def test_calls_through_one_helper_keep_their_own_callers_shapes_and_names(ranks):
    report = ranks.healthy(f"""\
def total(v): comm.Allreduce(MPI.IN_PLACE, v)
wide, tall, spare = np.zeros((2, 3)), np.zeros((3, 2)), np.zeros((2, 3))
for step in range({NAMED_CALLS} + 10):
    total(spare if step == 20 else wide)
    for _ in range(1 + step % 2): total([tall, wide][_])""")
    seen = [(call.site.stack[1].line, call.site.shape, call.name) for call in calls(report)]
    first = [(shape, name) for line, shape, name in seen if line == 4]
    assert {shape for shape, _ in first} == {"f64[2,3]"}
    assert [name for _, name in first] == ["wide"] * 20 + ["spare"] + ["wide"] * (NAMED_CALLS - 21) + [""] * 10
    assert seen[-2:] == [(5, "f64[3,2]", ""), (5, "f64[2,3]", "wide")]


def test_code_that_takes_the_memory_of_freed_code_has_its_own_line(ranks):
    report = ranks.healthy("for n in range(40): exec(compile(n * chr(10) + 'comm.Barrier()', 'generated.py', 'exec'))")
    assert [call.frame.line for call in calls(report)] == list(range(1, 41))


def test_messages_of_ever_new_lengths_do_not_fill_the_tables(ranks):
    report = ranks.healthy("for n in range(1, 1001): comm.Sendrecv(np.ones(n), right, recvbuf=np.ones(n), source=left)")
    seen = calls(report)
    assert seen[-1].describe().startswith("Sendrecv f64[1000]")
    assert len({call.site for call in seen}) < 300


def test_a_matching_probe_finds_and_fails_as_it_does_without_us(ranks):
    report = ranks.healthy("""
assert comm.improbe() is comm.Improbe(source=left) is MPI.Message.iprobe(comm) is MPI.Message.Iprobe(comm=comm) is None
try: comm.Improbe(1, 2, None, 4)
except TypeError as error: text = str(error)
assert text.startswith("Improbe")
comm.Barrier()
request = comm.isend(rank, right)
while not (message := MPI.Message.iprobe(comm, left)): pass
assert (message.recv(), request.wait()) == (left, None)""")
    assert [(call.function, call.frame.line) for call in calls(report)][-1] == ("Improbe", 8)


def test_thousands_of_open_requests_are_each_followed_to_their_end(ranks):
    report = ranks.healthy("""
rows, one = np.zeros((5000, 1)), np.ones(1)
requests = [comm.Irecv(row, left) for row in rows] + [comm.Isend(one, right) for _ in rows]
for request in requests[::2]:
    while not request.Get_status(): pass
MPI.Request.Waitall(requests)""")
    assert (len(report.events), set(report.events.state), report.notes) == (30_000, {"done"}, [])


def test_a_guarded_wait_for_many_requests_ends_and_fails_as_it_does_without_us(ranks):
    ranks.run("""
rows, one, errors = np.zeros((40, 1)), np.ones(1), None
lasting = [comm.Barrier_init(), comm.Recv_init(rows[0], left, 99)]
lasting[0].Start()
requests = [MPI.REQUEST_NULL, *lasting, comm.Ibarrier()] + [comm.Irecv(row, left) for row in rows]
time.sleep(0.02 * rank)
requests += [comm.Isend(one, right) for _ in rows]
MPI.Request.Waitall(requests)
total, statuses = rows.sum(), [MPI.Status() for _ in rows]
requests = [comm.Irecv(row, left) for row in rows]
time.sleep(0.02 * rank)
for number in range(40): comm.Send(np.ones(1 + (number == 39)), right)
try: MPI.Request.Waitall(requests, statuses)
except MPI.Exception: errors = [MPI.Get_error_class(status.error) for status in statuses]""")
    ranks.healthy("assert (total, errors) == (40, [0] * 39 + [MPI.ERR_TRUNCATE]), (total, errors)")


def test_requests_that_are_dropped_take_no_memory_without_end(ranks):
    ranks.healthy("""
import psutil
sizes, one = [], np.ones(1)
for _ in range(2):
    for _ in range(100_000 * (rank == 0)): comm.Isend(one, MPI.PROC_NULL)
    sizes.append(psutil.Process().memory_info().rss)
assert sizes[1] - sizes[0] < 5 << 20, sizes""")


def test_every_kind_of_change_to_a_send_buffer_is_seen(ranks):
    report = ranks.run("""
def put(index, value): return lambda data: data.__setitem__(index, value)
def swap(data): data[[40, 296]] = data[[296, 40]]
changes = [put(0, 5), put(-1, 5), put(2000, 5), put(slice(None), 2), lambda data: np.negative(data, out=data), swap]
for change in [*changes, lambda data: None]:
    for data in (np.zeros(1 << 15), np.zeros(4099, int)[3:], np.ones(4101, "b")[1:]):
        data[40] = 3
        request = comm.Isend(data, right)
        change(data)
        comm.Recv(data.copy(), left), request.Wait()""")
    sends = [call for call in calls(report) if call.function == "Isend"]
    assert [bool(call.flags & Flag.CHANGED) for call in sends] == [True] * 18 + [False] * 3


def test_a_buffer_beyond_the_budget_is_sampled_from_end_to_end(ranks):
    report = ranks.run("""
megabyte = np.ones(1 << 17)
for _ in range(256): MPI.Request.Waitall([comm.Isend(megabyte, rank), comm.Irecv(megabyte.copy(), rank)])
for length in (32 << 10) + 1, 100_003:
    for index in 0, (length - 4096) // 7 * 3 + 4095, -8, slice(0):
        data = np.zeros(length + 1, "b")[1:]
        request = comm.Isend(data, right)
        data[index] = 1
        comm.Recv(data.copy(), left), request.Wait()""")
    sends = [call for call in calls(report) if call.function == "Isend"]
    assert [bool(call.flags & Flag.CHANGED) for call in sends[256:]] == [True, True, True, False] * 2


def test_a_late_receive_into_the_middle_of_a_large_send_buffer_is_seen(ranks):
    report = ranks.run("""
field, room, news = np.ones(1 << 17), np.zeros(1 << 17), np.full(10, 2.0)
for target in [room[:10]] * 7 + [field[5000:5010]]:
    request = comm.Isend(field, rank)
    comm.Sendrecv(news, rank, 1, target, rank, 1)
    comm.Recv(room, rank)
    request.Wait()""")
    sends = [call for call in calls(report) if call.function == "Isend"]
    assert [bool(call.flags & Flag.CHANGED) for call in sends] == [False] * 7 + [True]


def test_a_send_buffer_that_is_unmapped_or_protected_before_its_wait_is_not_read(ranks):
    ranks.healthy("""
import ctypes, mmap
libc, PAGE = ctypes.CDLL(None), mmap.PAGESIZE
libc.mmap.restype = ctypes.c_size_t
for spoil, page in [(libc.munmap, 0), (libc.munmap, 1), (libc.mprotect, 0), (libc.mprotect, 2)]:
    start = libc.mmap(None, 3 * PAGE, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    request = comm.Isend(MPI.buffer.fromaddress(start, 3 * PAGE), right)
    comm.Recv(bytearray(3 * PAGE), left), comm.Barrier()
    assert spoil(ctypes.c_size_t(start + page * PAGE), PAGE, 0) == 0
    request.Wait()""")
