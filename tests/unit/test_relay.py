"""What a guest can make its relay hold."""

import asyncio
import socket

from sublet.contracts.credentials import Credentials
from sublet.contracts.relay import Ticket
from sublet_executor.relay.main import Relay
from sublet_executor.relay.order import Order
from sublet_executor.relay.uplink import Uplink
from sublet_worker.boot import HEADER


async def test_a_connection_that_is_no_longer_counted_is_dropped_with_its_unread_replies(monkeypatch):
    async def answer(*_):
        return bytes(50_000)

    monkeypatch.setattr(Uplink, "request", answer)
    ticket = Ticket(password="", subject="tasks.0", key=bytes(32))
    relay = Relay(Order(credentials=Credentials(urls=()), ticket=ticket, job_id="1", attempt=1, ranks=1))
    guest, relays_end = socket.socketpair()
    with guest, relays_end:
        relays_end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        guest.send(HEADER.pack(1, 0))
        guest.shutdown(socket.SHUT_WR)
        await relay._serve(*await asyncio.open_unix_connection(sock=relays_end))
        await asyncio.sleep(0)
        assert relays_end.fileno() == -1
