"""A process that is sampled: python scenes.py SCENE. It prints its descriptors, and then plays the scene for good."""

import concurrent.futures
import functools
import gc
import json
import multiprocessing
import os
import queue
import sys
import threading
import time

from allranks.protocol.checks import Checks
from allranks.rank.probes.execution import execute
from allranks.rank.probes.tracer import Tracer
from allranks.trace.entries.cells import Begin
from allranks.trace.records import Flag, Kind, State

tracer = Tracer()


def start(target, name=None):
    thread = threading.Thread(target=target, name=name, daemon=True)
    thread.start()
    return thread


def sleep():
    time.sleep(1000)  # sleeps


def compute():
    while True: pass  # computes  # fmt: skip  # noqa: E701


def collect():
    kept = [[number] for number in range(200_000)]
    while kept: gc.collect()  # collects  # fmt: skip  # noqa: E701


def größe_数():
    class Loader:
        def __init__(self):
            min([1], key=lambda _: next(rows()))  # passes through C

    def rows():
        yield sleep()  # generates

    Loader()  # builds


def churn():
    def descend(depth):
        if depth:
            min([depth - 1], key=descend)

    while True:
        descend(12)
        exec("(lambda: 1)()")


def recurse(depth=600):
    if depth:
        recurse(depth - 1)
    sleep()


def load(batches):
    while True:
        time.sleep(0.05)  # loads
        batches.put(1)


def wait_for_queue():
    """Beside the loader there are idle threads, one that sleeps through it all, and an engine's heartbeat."""
    heartbeat = compile("while True: time.sleep(0.001)", "/site-packages/zmq/devices/basedevice.py", "exec")
    start(functools.partial(exec, heartbeat, {"time": time}))
    batches = queue.Queue()
    start(sleep)
    for _ in range(5):
        start(queue.Queue().get)
    start(lambda: load(batches), "loader")
    while True:
        batches.get()  # gets


def wait_for_future():
    concurrent.futures.ThreadPoolExecutor(thread_name_prefix="reader").submit(sleep).result()


def wait_for_lock():
    def hold():
        with lock:
            is_held.set()
            sleep()

    lock, is_held = threading.Lock(), threading.Event()
    start(hold, "sk-4f9c2e7a1b8d6035e9f2")
    is_held.wait()
    lock.acquire()  # acquires


def wait_for_one_of_two():
    def read():
        begun.append(read)
        time.sleep(1000)

    def write():
        begun.append(write)
        time.sleep(1000)

    begun = []
    start(read)
    thread = start(write)
    while len(begun) < 2:
        time.sleep(0.001)
    thread.join()  # joins


def wait_for_process():
    start(sleep)
    multiprocessing.get_context("spawn").Semaphore(0).acquire()  # waits for another process


def wait_in_c():
    import ctypes

    start(sleep)
    libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
    for _ in range(2):
        libc.pthread_mutex_lock(mutex)  # locks in C


def nap_beside(work):
    start(work, "hog")
    while True:
        time.sleep(0.0001)  # naps


def wait_for_gil():
    nap_beside(compute)


def wait_for_collection():
    nap_beside(collect)


def sleep_beside_collection():
    start(collect)
    sleep()


def sleep_while_child_collects():
    if os.fork() == 0:
        gc.callbacks.append(lambda *_: os._exit(0))  # it never gets to the end of this collection
        gc.collect()
    os.wait()
    sleep()


def compile_something():
    tracer.recorder.vitals.note_compiling(threading.get_ident(), True)
    sleep()


def call(ring, state, flags=0):
    tracer.recorder.rings[ring].append(Kind.COLLECTIVE, state, flags, 1, 0, 0, thread=threading.get_ident())


def wait_in_mpi():
    call("mpi.ring", State.ENTERED)
    sleep()


def loop_in_thread():
    def loop():
        call("host.ring", State.DONE, Flag.BACKGROUND)
        time.sleep(1000)  # loops

    start(loop).join()


if __name__ == "__main__":
    tracer.install()
    tracer.begin(Begin(1, time.time_ns(), "scenes.py"), Checks(guard=False))
    print(json.dumps(tracer.recorder.fds), flush=True)
    raise execute(globals()[sys.argv[1]])
