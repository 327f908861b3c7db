"""Runs a check on many seeds in child processes, and outlives those that crash or hang."""

import faulthandler
import multiprocessing
import signal
import traceback
from multiprocessing.connection import wait

_SEEDS_PER_PROCESS = 200  # bounds what one process can leak
_FORK = multiprocessing.get_context("fork")


def outcomes(check, seeds, jobs, seconds):
    """Yields each seed with what went wrong in `check(seed)`, or None, in the order in which they finish.

    A seed may take `seconds` of CPU time. A deadlock takes none, so ten times as many idle polls end a seed too.
    Neither counts the time for which the whole run is suspended.
    """
    pending, busy = list(seeds)[::-1], {}

    def assign(worker=None):
        if worker and (not pending or worker.served >= _SEEDS_PER_PROCESS):
            worker.end()
            worker = None
        if pending:
            worker = worker or _Worker(check, seconds)
            worker.begin(pending.pop())
            busy[worker.pipe] = worker

    try:
        for _ in range(jobs):
            assign()
        while busy:
            ready = wait(busy, timeout=1)
            for worker in list(busy.values()):
                worker.polls += not ready
                if worker.pipe in ready or worker.polls > 10 * seconds:
                    del busy[worker.pipe]
                    outcome = worker.seed, worker.problem()
                    assign(worker if outcome[1] is None else worker.end())  # a failure may have damaged it
                    yield outcome
    finally:
        for worker in busy.values():
            worker.end()


class _Worker:
    def __init__(self, check, seconds):
        self.pipe, theirs = _FORK.Pipe()
        self.process = _FORK.Process(target=_serve, args=(theirs, self.pipe, check, seconds), daemon=True)
        self.process.start()
        theirs.close()
        self.served = 0

    def begin(self, seed):
        self.seed, self.served, self.polls = seed, self.served + 1, 0
        self.pipe.send(seed)

    def problem(self):
        if not self.pipe.poll():
            return "it hangs, using no CPU time"
        try:
            return self.pipe.recv()
        except EOFError:
            self.process.join()
        code = self.process.exitcode
        if code == -signal.SIGPROF:
            return "it ran out of CPU time"
        return f"it crashed with {signal.Signals(-code).name if code < 0 else f'status {code}'}"

    def end(self):
        self.process.kill()
        self.process.join()
        self.pipe.close()


def _serve(pipe, parents, check, seconds):
    parents.close()
    faulthandler.enable(file=2)
    while True:
        seed = pipe.recv()
        signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends the process, even inside a kernel
        try:
            check(seed)
        except Exception:
            pipe.send(traceback.format_exc(limit=-6))
        else:
            pipe.send(None)
