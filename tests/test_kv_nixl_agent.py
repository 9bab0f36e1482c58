"""The wrapper on NIXL, with two agents in one process."""

import time

import pytest
import torch

from deep_ep_py.links.nixl_agent import NixlAgent, NixlError


def test_an_agent_writes_reads_and_notifies(monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    ours, theirs = NixlAgent(), NixlAgent()
    here, there = torch.arange(64, dtype=torch.uint8), torch.zeros(64, dtype=torch.uint8)
    ours.register(here.data_ptr(), 64)
    theirs.register(there.data_ptr(), 64)
    peer = ours.add_peer(theirs.metadata())
    assert peer == theirs.name

    def notified():
        deadline = time.monotonic() + 10
        while not (transfer.is_done() & bool(messages.extend(theirs.notifications().get(ours.name, [])) or messages)):
            assert time.monotonic() < deadline
        return messages.pop()

    messages = []
    transfer = ours.prepare("WRITE", peer, [here.data_ptr() + 8], [there.data_ptr()], [4])
    for note in (b"first", b"\x00\xff"):
        here[8] += 1
        transfer.post(note)
        assert notified() == note and there[:5].tolist() == [here[8], 9, 10, 11, 0]
    transfer = ours.prepare("READ", peer, [here.data_ptr()], [there.data_ptr() + 1], 2)
    transfer.post(b"read")
    assert notified() == b"read" and here[:3].tolist() == [9, 10, 2]
    ours.notify(peer, b"alone")
    assert notified() == b"alone"

    with pytest.raises(NixlError, match="prepare a transfer"):
        ours.prepare("READ", peer, [here.data_ptr()], [there.data_ptr() + 60], [8])
    with pytest.raises(NixlError, match="metadata"):
        ours.add_peer(b"not metadata")
    for agent in (ours, theirs, ours):
        agent.close()
    with pytest.raises(NixlError, match="released"):
        transfer.is_done()
    with pytest.raises(NixlError, match="closed"):
        ours.notifications()
