import io
import threading

import pytest

from lowtide.core.progress import working


class Screen(io.StringIO):
    def __init__(self, terminal):
        super().__init__()
        self.terminal, self.shown = terminal, threading.Event()

    def isatty(self):
        return self.terminal

    def write(self, text):
        if "measuring" in text:
            self.shown.set()
        return super().write(text)


@pytest.fixture
def show(monkeypatch):
    def show(stderr, original, patience_s=20):
        monkeypatch.setattr("lowtide.core.progress._QUIET_S", 0.01)
        monkeypatch.setattr("sys.stderr", stderr)
        monkeypatch.setattr("sys.__stderr__", original)
        with working("planning"), working("measuring") as task:
            task.advance(2, 7)
            stderr.shown.wait(patience_s)
        return stderr.getvalue()

    return show


def test_a_terminal_gets_one_line_that_clears_itself(show):
    text = show(Screen(True), None)
    assert "lowtide: measuring (3 of 7)" in text
    assert "\n" not in text and text.rstrip("\r").endswith(" ")


def test_a_terminal_that_another_display_has_taken_over_gets_whole_lines(show):
    assert show(Screen(False), Screen(True)).endswith("lowtide: measuring...\n")


def test_a_log_file_and_other_ranks_get_nothing(show, monkeypatch):
    assert show(Screen(False), Screen(False), 0.1) == ""
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert show(Screen(True), None, 0.1) == ""
