import json
import threading


class MetricWriter:
    def __init__(self, path, capacity=4):
        self.path, self.capacity = path, capacity
        self.rows = []
        self.lock = threading.Lock()

    def write(self, **row):
        with self.lock:
            self.rows.append(row)
            if len(self.rows) >= self.capacity:
                self.flush()  # HERE

    def flush(self):
        with self.lock, open(self.path, "a") as file:  # HERE
            file.writelines(json.dumps(row) + "\n" for row in self.rows)
            self.rows.clear()
