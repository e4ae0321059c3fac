"""C libraries that call MPI, as parallel HDF5 does."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import allranks
from allranks.report import evidence_of
from tests.ranks import allranks as command
from tests.recording.jobs import log_of, recorded

pytestmark = [pytest.mark.slow, pytest.mark.cluster(3, "mpi")]

LIBRARY = """
#include <Python.h>
#include <mpi.h>
#include <pthread.h>
#include <unistd.h>
int flush(void) { return MPI_Barrier(MPI_COMM_WORLD); }
int start(void) { return MPI_Init(NULL, NULL); }
int stop(void) { return MPI_Finalize(); }
int own_rank(void) { int rank; MPI_Comm_rank(MPI_COMM_WORLD, &rank); return rank; }
void send_edge(int *edge, int n, int change) {
  MPI_Request request;
  MPI_Isend(edge, n, MPI_INT, 1, 0, MPI_COMM_WORLD, &request);
  edge[0] += change;
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  edge[0]++;
}
static void *flush_in_thread(void *unused) { flush(); return NULL; }
void flush_from_own_thread(void) {
  pthread_t thread;
  pthread_create(&thread, NULL, flush_in_thread, NULL);
  pthread_join(thread, NULL);
}
static volatile int stage;
int has_begun(void) { return stage; }
void flush_when_told(void) { for (stage = 1; stage != 2;) usleep(100); flush(); stage = 0; }
void tell_and_wait(void) { for (stage = 2; stage;) usleep(100); }
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
void flush_under_lock(void) { pthread_mutex_lock(&mutex); flush(); pthread_mutex_unlock(&mutex); }
int is_locked(void) { return pthread_mutex_trylock(&mutex) || pthread_mutex_unlock(&mutex); }
static PyObject *call_flush(PyObject *self, PyObject *none) {
  return flush() ? PyErr_Format(PyExc_OSError, "cannot flush") : Py_NewRef(Py_None);
}
static PyMethodDef methods[] = {{"flush", call_flush, METH_NOARGS}, {NULL}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "storage", NULL, 0, methods};
PyMODINIT_FUNC PyInit_storage(void) { return PyModuleDef_Init(&module); }
"""
MPI4PY = "from mpi4py import MPI; rank = MPI.COMM_WORLD.rank"
# Each is one line, and gives `storage` and `rank`.
ORDERS = {
    "an extension ahead of mpi4py": f"import storage; {MPI4PY}",
    "ctypes ahead of mpi4py": f"import ctypes; storage = ctypes.CDLL('./storage.so'); {MPI4PY}",
    "cffi ahead of mpi4py": "import cffi; ffi = cffi.FFI(); ffi.cdef('int flush(void);')"
    f"; storage = ffi.dlopen('./storage.so'); {MPI4PY}",
    "with global symbols": f"import ctypes; storage = ctypes.CDLL('./storage.so', ctypes.RTLD_GLOBAL); {MPI4PY}",
    "which starts MPI itself": f"import ctypes; storage = ctypes.CDLL('./storage.so'); storage.start(); {MPI4PY}"
    "; import atexit; atexit.register(storage.stop)",
    "without mpi4py": "import atexit, ctypes; storage = ctypes.CDLL('./storage.so'); storage.start()"
    "; rank = storage.own_rank(); atexit.register(storage.stop)",
}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    (folder / "storage.c").write_text(LIBRARY)
    # Its table of calls is read-only, as conda-forge and Debian build theirs.
    flags = ["-shared", "-fPIC", "-Wl,-z,relro,-z,now", f"-I{sysconfig.get_path('include')}"]
    subprocess.run(
        [Path(sys.executable).with_name("mpicc"), "storage.c", *flags, "-o", "storage.so"], cwd=folder, check=True
    )
    return folder / "storage.so"


@pytest.fixture
def ranks(ranks, library):
    ranks.healthy(f"import ctypes, sys; sys.path.append({str(library.parent)!r}); import storage")
    return ranks


@pytest.mark.parametrize("change", [0, 1])
def test_a_send_buffer_that_changes_in_c_is_found(ranks, change):
    report = ranks.run(f"""
edge = np.ones(100_000, "i")
if rank == 0: ctypes.CDLL(storage.__file__).send_edge(ctypes.c_void_p(edge.ctypes.data), edge.size, {change})
if rank == 1: comm.Recv(edge, 0)
""")
    assert (report.cause, report.culprits) == [("none", []), ("values", [0])][change], str(report)


def test_the_error_that_a_library_makes_of_a_refusal_is_not_the_users(ranks):
    report = ranks.run("if rank == 0: storage.flush()\ncomm.allreduce(1)")
    assert (report.cause, report.culprits, report.site.line) == ("absent", [0], 1), str(report)
    assert "OSError" not in str(report)
    report = ranks.run("storage.flush(); raise OSError('a full disk')")
    assert (report.cause, "a full disk" in str(report)) == ("error", True)


def lines_of_calls(report):
    cell, _ = evidence_of(report)
    return [call.frame and call.frame.line for call in cell.calls(0, cell.ranks[0].events)]


def test_a_call_gets_the_python_line_of_its_thread_if_that_has_one(ranks):
    report = ranks.healthy("""\
for step in range(2):
    storage.flush()  # with the GIL
    ctypes.CDLL(storage.__file__).flush()  # without it
ctypes.PyDLL(storage.__file__).flush_from_own_thread()""")
    assert lines_of_calls(report) == [2, 3, 2, 3, None]


def test_a_call_goes_on_though_the_gil_is_held_by_a_thread_that_waits_for_it(ranks):
    report = ranks.healthy("""\
with_gil, without = ctypes.PyDLL(storage.__file__), ctypes.CDLL(storage.__file__)
thread = threading.Thread(target=without.flush_when_told)
thread.start()
while not without.has_begun(): time.sleep(0.001)
with_gil.tell_and_wait()
thread.join()""")
    assert lines_of_calls(report) == [None]


def test_a_library_that_holds_the_gil_is_not_entered_by_the_users_threads(ranks):
    report = ranks.healthy("""\
with_gil, has_ended, seen = ctypes.PyDLL(storage.__file__), False, set()
def poll():
    while not has_ended: seen.add(with_gil.is_locked())
thread = threading.Thread(target=poll)
thread.start()
with_gil.flush_under_lock()
exec("storage.flush()", {"storage": storage, "phil": threading.RLock()})  # as in h5py, which has a lock of its own
has_ended = True
thread.join()
assert 1 not in seen""")
    assert [line is None for line in lines_of_calls(report)] == [True, False]
    assert lines_of_calls(ranks.healthy("storage.flush()")) == [1]


def test_no_finalizer_runs_in_the_middle_of_a_librarys_call(ranks):
    ranks.healthy("""\
import gc
threads, usual = set(), gc.get_threshold()
gc.callbacks.append(lambda *_: threads.add(threading.get_ident()))
gc.set_threshold(20)
storage.flush()
gc.set_threshold(*usual)
gc.callbacks.pop()
assert gc.isenabled() and threads <= {thread.ident for thread in threading.enumerate()}""")


def test_an_error_ahead_of_a_refused_cleanup_stays_the_cause(ranks):
    report = ranks.run("try:\n    1 / rank\n    comm.allreduce(1)\nfinally:\n    if rank == 0: storage.flush()")
    assert (report.cause, report.culprits) == ("error", [0]), str(report)
    assert "ZeroDivisionError" in str(report)


def record(library, folder, source, *flags):
    (folder / library.name).symlink_to(library)
    with recorded(folder, source, 2, "mpi", flags=flags) as [job]:
        status = job.wait(100)
    return status, allranks.load(folder / "trace")


@pytest.mark.parametrize("order", ORDERS)
def test_record_traces_a_library_whenever_it_is_loaded(library, tmp_path, order):
    status, report = record(library, tmp_path, f"{ORDERS[order]}\nfor step in range(5): storage.flush()")
    assert (status, report.notes, log_of(tmp_path)) == (0, [], "")
    assert report.summary.startswith("no divergence: 2 ranks, 5 collectives"), str(report)


def test_tracing_mpi_leaves_numpy_for_the_program_to_configure(library, tmp_path):
    source = f"import storage, sys; {MPI4PY}\nMPI.COMM_WORLD.Bcast([bytearray(8), MPI.INT]); MPI.COMM_WORLD.bcast(1)"
    status, report = record(library, tmp_path, f"{source}\nassert 'numpy' not in sys.modules")
    assert (status, report.cause) == (0, "none"), str(report)


@pytest.mark.parametrize(
    "order", ["an extension ahead of mpi4py", pytest.param("without mpi4py", marks=pytest.mark.exhaustive)]
)
def test_record_ends_a_hang_in_a_library_that_came_first(library, tmp_path, order):
    source = f"{ORDERS[order]}\nstorage.flush()\nif rank == 0: storage.flush()"
    status, report = record(library, tmp_path, source, "--timeout", 1, "--abort")
    assert (status != 0, report.cause) == (True, "absent"), str(report)
    assert "if rank == 0: storage.flush()" in str(report)


@pytest.mark.parametrize("order", ["an extension ahead of mpi4py", "without mpi4py"])
def test_run_guards_a_library_that_came_first(library, tmp_path, order):
    (tmp_path / library.name).symlink_to(library)
    (tmp_path / "job.py").write_text(f"{ORDERS[order]}\nstorage.flush()\nif rank == 0: storage.flush()")
    result = command("run", "job.py", "--runtime", "mpi", "--timeout", 3, cwd=tmp_path)
    assert (result.returncode, "(absent" in result.stdout) == (1, True), result.stdout + result.stderr
    assert "job.py:3" in result.stdout


@pytest.mark.parametrize("load", ["import broken", "import ctypes; ctypes.CDLL('./broken.so')"])
def test_a_library_that_cannot_be_loaded_fails_as_it_does_without_record(tmp_path, load):
    (tmp_path / "broken.so").touch()
    (tmp_path / "job.py").write_text(load)
    plain = subprocess.run([sys.executable, "job.py"], cwd=tmp_path, capture_output=True, text=True)
    assert "broken.so" in plain.stderr
    assert command("record", "--out", "trace", "job.py", cwd=tmp_path).stderr == plain.stderr
