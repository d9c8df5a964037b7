"""Other processes and threads that use the library, on a test's word."""

import concurrent.futures
import multiprocessing
import sys
import textwrap

import spillfs
from tests.support import REPO, eventually, run

FORK = multiprocessing.get_context("fork")


class Actor:
    """A child process that holds views. Its methods return before the child has answered."""

    def __init__(self):
        self._pipe, theirs = FORK.Pipe()
        self.process = FORK.Process(target=self._serve, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()

    @staticmethod
    def _serve(pipe):
        held = []
        while True:
            options, data = pipe.recv()
            try:
                if options is None:
                    while held:
                        held.pop().release()
                else:
                    held.append(spillfs.acquire(**options))
                    if data:
                        memoryview(held[-1][0])[: len(data)] = data
                pipe.send(None)
            except OSError as error:
                pipe.send(error)

    def ask(self, store=None, **options):
        self._pipe.send((options, store))

    def answer(self):
        """None, or the error."""
        assert self._pipe.poll(60), "the actor never answered"
        return self._pipe.recv()

    def has_answered(self):
        return self._pipe.poll()

    def hold(self, **options):
        self.ask(**options)
        assert self.answer() is None

    def release(self):
        self._pipe.send((None, None))
        assert self.answer() is None

    def kill(self):
        self.process.kill()
        self.process.join()


def await_waiters(mount, count):
    eventually(lambda: mount.status()["waiters"] == count, f"{count} waiters")


def in_background(function, *arguments, **options):
    pool = concurrent.futures.ThreadPoolExecutor(1)
    future = pool.submit(function, *arguments, **options)
    pool.shutdown(wait=False)
    return future


def contents(target, **options):
    with spillfs.acquire(read=[target], **options) as (view,):
        return bytes(view)


def python(script, *arguments, **options):
    """Runs a script in a new interpreter that has imported spillfs, os and sys."""
    source = "import os, sys, spillfs\n" + textwrap.dedent(script)
    return run(sys.executable, "-c", source, *arguments, cwd=REPO, **options)


def assert_nothing_held(mount):
    def held():
        status = mount.status()
        return status["pins"] or any(tier["pinned"] for tier in status["tiers"].values())

    eventually(lambda: not held(), "every pin to go")
