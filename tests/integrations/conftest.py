import logging

import pytest

from hf_nested.attention import varlen


@pytest.fixture
def attended(monkeypatch):
    """The lengths of the sequences in each unpadded attention call. A patch that does nothing leaves it empty."""
    calls, choose = [], varlen.backend_for

    def record(call, preferred):
        if logging.root.manager.disable < logging.CRITICAL:  # the probe silences logs, and does not count
            calls.append(call.keys.length_list())
        return choose(call, preferred)

    monkeypatch.setattr(varlen, "backend_for", record)
    return calls
