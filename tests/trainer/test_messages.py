"""Warnings and notes on the terminal."""

import contextlib
import io
import logging

from megatron.training._messages import log, own_log
from support.ranks import launch


def speak():
    with contextlib.redirect_stderr(io.StringIO()) as terminal:
        logging.basicConfig(level=logging.INFO, force=True)
        log.warning("50% is lost")
        log.info("it resumes")
        own_log.warning("this disk is full")
    return terminal.getvalue().splitlines()


def test_each_is_shown_once_by_the_right_ranks_whatever_the_root_logger_does():
    first, second = launch(2, speak)
    assert first == ["warning: 50% is lost", "note: it resumes", "warning: this disk is full"]
    assert second == ["warning: this disk is full"]
