import logging

import pytest

from hf_nested.attention.portable import Portable


@pytest.fixture
def attended(monkeypatch):
    """The lengths of the sequences in each unpadded attention call. A patch that does nothing leaves it empty."""
    calls, attend = [], Portable.__call__

    def record(self, call):
        if logging.root.manager.disable < logging.CRITICAL:  # the probe silences logs, and does not count
            calls.append(call.keys.length_list())
        return attend(self, call)

    monkeypatch.setattr(Portable, "__call__", record)
    return calls
