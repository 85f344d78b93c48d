"""Pods that end, come back and start, at a steady rate."""

import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

CHANGES_PER_SECOND = 50
WRITERS = 5
CHANGES_PER_POD = 3


class Churn:
    """Only pods with GPUs change, so each alters a job and its node. All are back when the block ends."""

    def __init__(self, site):
        self._site = site
        self._stopped = threading.Event()
        self._pool = ThreadPoolExecutor(WRITERS)

    def __enter__(self):
        pods = [pod for pod in self._site.pods if pod.gpus]
        random.Random(0).shuffle(pods)
        self._began = time.monotonic()
        self._writers = [self._pool.submit(self._replace, pods[it::WRITERS], it) for it in range(WRITERS)]
        return self

    def __exit__(self, *exception):
        self._stopped.set()
        changes = sum(writer.result() for writer in self._writers)
        self.changes_per_second = changes / (time.monotonic() - self._began)
        self._pool.shutdown()

    def _replace(self, pods, first_turn):
        api, turns = self._site.api, itertools.count(first_turn, WRITERS)

        def await_turn():
            self._stopped.wait(self._began + next(turns) / CHANGES_PER_SECOND - time.monotonic())

        for replaced, pod in enumerate(itertools.cycle(pods), 1):
            await_turn()
            api.delete(pod.path)
            await_turn()
            api.create(pod.collection, pod.manifest())
            await_turn()
            api.patch(f"{pod.path}/status", pod.running())
            if self._stopped.is_set():
                return replaced * CHANGES_PER_POD
        return 0
