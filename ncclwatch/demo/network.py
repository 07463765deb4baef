"""The scripts are right, and the connections between them are not."""

import os
import socket
import time
from contextlib import ExitStack, suppress

import psutil

from ncclwatch.demo.stage import average_gradients, join, scenario


def cut_connections_to_peers() -> None:
    store_port = int(os.environ["MASTER_PORT"])
    for link in psutil.Process().net_connections("tcp"):
        if link.raddr and store_port not in (link.laddr.port, link.raddr.port):
            with socket.socket(fileno=os.dup(link.fd)) as connection:
                connection.shutdown(socket.SHUT_RDWR)


@scenario("transport", ranks=3)
def cut_link(rank: int) -> None:
    """The connections between the ranks break while all of them are well."""
    join()
    time.sleep(0.5)
    if rank == 1:
        cut_connections_to_peers()
    average_gradients()


@scenario("startup", ranks=2)
def port_in_use(rank: int) -> None:
    """Something else is listening on the rendezvous port."""
    os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)
    with ExitStack() as squatter:
        with suppress(OSError):  # under torchrun, its own store has the port
            if rank == 0:
                address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
                squatter.enter_context(socket.create_server(address))
        join()
