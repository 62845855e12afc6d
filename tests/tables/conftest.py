import logging
import sys

import pytest

from hf_mixradix import messages


@pytest.fixture(autouse=True)
def _messages_on_standard_error(monkeypatch, caplog):
    """Show what the readers say, as the command does."""
    handler = logging.Handler()
    handler.emit = lambda record: print(record.getMessage(), file=sys.stderr)
    monkeypatch.setattr(messages.logger, "handlers", [handler])
    caplog.set_level(logging.INFO, messages.logger.name)
