import sys

import pytest

from oxjax import console


@pytest.mark.parametrize("delay", [0, 1000])
def test_a_meter_leaves_nothing_on_the_screen_even_after_a_message(delay, capsys, monkeypatch):
    monkeypatch.setattr(console.logger, "handlers", [])
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(console, "BAR_SECONDS", delay)
    with console.messages():
        with console.Meter("Sampled") as meter:
            meter.add(2 << 20)
            console.logger.info("During")
        console.logger.info("After")
    written = capsys.readouterr().err

    def as_shown(line):
        shown = ""
        for part in line.split("\r"):
            shown = part + shown[len(part) :]
        return shown.rstrip()

    assert ("Sampled" in written) == (delay == 0)
    assert [as_shown(line) for line in written.split("\n")] == ["During", "After", ""]
