"""Runs programs, spillfs among them."""

import os
import shlex
import subprocess

from tests.support.paths import SPILLFS


def run(*command, check=True, env=None, timeout=120, text=True, **options):
    """Captures the output. `env` adds to the environment; `check` demands exit status 0."""
    words = [str(word) for word in command]
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    options.setdefault("stdout", subprocess.PIPE)
    options.setdefault("stderr", subprocess.PIPE)
    result = subprocess.run(
        words, env=environment(env), timeout=timeout, text=text, check=False, **options
    )
    assert not check or result.returncode == 0, (
        f"{shlex.join(words)} exited with {result.returncode}\n{result.stdout}\n{result.stderr}"
    )
    return result


def environment(extra):
    return os.environ | {name: str(value) for name, value in (extra or {}).items()}


def spillfs_cli(*arguments, **options):
    return run(SPILLFS, *arguments, **options)


def assert_refused(result, *words, status=1):
    """The command failed with `status` and one line on stderr that has each of `words`."""
    assert result.returncode == status, f"exit status {result.returncode}: {result.stderr}"
    assert len(result.stderr.splitlines()) == 1, result.stderr
    for word in words:
        assert str(word) in result.stderr
