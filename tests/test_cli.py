"""What all subcommands share."""

import os
import signal
import sys

import pytest

from sepconv.cli import main


@pytest.mark.parametrize("buffering", [1, -1], ids=["by line", "at the end"])
def test_a_reader_that_leaves_ends_the_command_quietly(buffering, monkeypatch, capsys):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w", buffering) as output, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", output)
        assert main(["tune", "--list"]) == 128 + signal.SIGPIPE
    assert not capsys.readouterr().err


def test_any_other_broken_pipe_is_reported(monkeypatch, capfd):
    def lose_a_worker(arguments):
        raise BrokenPipeError("the worker is gone")

    monkeypatch.setattr("sepconv.cli.tune._tune", lose_a_worker)
    assert main(["tune"]) == 2
    assert "the worker is gone" in capfd.readouterr().err
