import queue
import threading
import time

import numpy as np


class Prefetcher:
    def __init__(self, seed, batches):
        self.ready = queue.Queue(maxsize=2)
        threading.Thread(target=self._read, args=(np.random.default_rng(seed), batches), daemon=True).start()

    def _read(self, rng, batches):
        for _ in range(batches):
            time.sleep(0.5)  # slow storage
            self.ready.put(rng.normal(size=(8, 2)).astype(np.float32))
        self.ready.put(None)

    def __iter__(self):
        while (rows := self.ready.get()) is not None:
            yield rows, np.ones(8, np.float32)
        while True:
            yield np.zeros((8, 2), np.float32), np.zeros(8, np.float32)
