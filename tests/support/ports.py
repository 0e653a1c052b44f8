"""A port for a launcher that must be told one in advance."""

import socket
from contextlib import contextmanager


@contextmanager
def reserved_port():
    """While the socket is bound, the system gives its port to no other test.

    It never listens, so a server that names the port and sets SO_REUSEADDR, as torch's store does, gets it.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]
