"""Reading and processing images in threads, a few ahead of the one that the model needs."""

import collections
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from torch import Tensor

from suite.batch.groups import Image

Inputs = dict[str, Tensor]  # of the tower, for one image, by the names of the model's arguments

_THREADS = 4
_AHEAD = 8  # images; one that is cut into tiles can take 100 MB


class PixelLoader:
    def __init__(self, load: Callable[[Image], Inputs]) -> None:
        self._load = load
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="images")
        self._waiting: collections.deque[Image] = collections.deque()
        self._started: collections.deque[tuple[Image, Future[Inputs]]] = collections.deque()

    def expect(self, images: Iterable[Image]) -> None:
        """In the order in which they will be taken."""
        self._waiting.extend(images)
        self._start_more()

    def take(self, image: Image) -> Inputs:
        """Any that were expected before it are given up."""
        if image not in self._waiting and all(image != started for started, _ in self._started):
            return self._load(image)
        while True:
            started, future = self._started.popleft()
            self._start_more()
            if started == image:
                return future.result()
            future.cancel()

    def _start_more(self) -> None:
        while self._waiting and len(self._started) < _AHEAD:
            image = self._waiting.popleft()
            self._started.append((image, self._threads.submit(self._load, image)))
