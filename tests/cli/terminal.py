"""A real terminal, in a tmux server of its own."""

import shlex
import shutil

import pytest

from tests.support import eventually, run


class Terminal:
    def __init__(self, folder, columns, rows):
        if not shutil.which("tmux"):
            pytest.skip("tmux is not installed")
        self._tmux = ["tmux", "-u", "-f", "/dev/null", "-S", folder / "tmux"]
        shell = "env PS1='ready> ' LC_ALL=C.UTF-8 HISTFILE= bash --norc --noprofile"
        self.tmux("new-session", "-d", "-x", columns, "-y", rows, shell)
        self.wait_for("ready>")

    def tmux(self, *words):
        return run(*self._tmux, *words, encoding="utf-8").stdout

    def type(self, *command):
        self.tmux("send-keys", "-l", shlex.join(map(str, command)))
        self.press("Enter")

    def press(self, key):
        self.tmux("send-keys", key)

    def screen(self):
        return self.tmux("capture-pane", "-p", "-J")

    def wait_for(self, text):
        return eventually(lambda: text in (shown := self.screen()) and shown, repr(text))

    def is_restored(self):
        return self.tmux("display", "-p", "#{alternate_on}#{cursor_flag}").strip() == "01"

    def close(self):
        self.tmux("kill-server")
