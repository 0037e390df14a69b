"""A response body for mock transports, in place of a connection."""

import httpx2


class WatchedStream(httpx2.SyncByteStream):
    closed = False

    def __init__(self, chunk):
        self._chunk = chunk

    def __iter__(self):
        yield self._chunk

    def close(self):
        self.closed = True
