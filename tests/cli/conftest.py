import contextlib

import pytest

from tests.cli.terminal import Terminal


@pytest.fixture
def terminal(tmp_path_factory):
    """terminal(columns, rows) opens one."""
    with contextlib.ExitStack() as cleanup:
        yield lambda *size: cleanup.enter_context(
            contextlib.closing(Terminal(tmp_path_factory.mktemp("tmux"), *size))
        )
