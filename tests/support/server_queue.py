"""Servers for a run of tests, of which only a few fit on one card and its host at once."""

from concurrent.futures import ThreadPoolExecutor


class ServerQueue:
    """Starts servers ahead of their tests, since compiling is slow, and stops each after its last.

    `needs` gives the names of each test's servers, in the order in which the tests will run.
    """

    def __init__(self, needs, start, at_once):
        self._needs, self._start, self._at_once = needs, start, at_once
        self.running = {}

    def advance_to(self, test):
        coming = list(self._needs.values())[list(self._needs).index(test) :]
        wanted = list(dict.fromkeys(name for names in coming for name in names))
        self._stop(self.running.keys() - set(wanted))
        for name in wanted:
            has_room = len(self.running) < self._at_once
            if name not in self.running and (has_room or name in self._needs[test]):
                self.running[name] = self._start(name)

    def close(self):
        self._stop(list(self.running))

    def _stop(self, names):
        with ThreadPoolExecutor(self._at_once) as pool:
            stops = [pool.submit(self.running.pop(name).__exit__) for name in names]
        for stop in stops:
            stop.result()
