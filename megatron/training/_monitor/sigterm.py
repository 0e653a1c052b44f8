"""SIGTERM, as seen from another thread than the main one.

torchrun sends it to the surviving ranks when one has failed, and SIGKILL 30 s later. Python runs handlers in
the main thread, which may be blocked on the device for good, but it writes to a wake-up socket at once.
"""

import ctypes
import os
import signal
import socket
import threading
from contextlib import suppress

_open: list["Sigterm"] = []


class Sigterm:
    """Until `close`, the signal's default action is left to the owner. A program's own handler still runs."""

    def __init__(self) -> None:
        self._has_come = False
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        if threading.current_thread() is not threading.main_thread():
            return
        earlier = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
        if earlier != -1:  # An event loop needs it.
            signal.set_wakeup_fd(earlier)
            return
        _open.append(self)
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._handle)

    def has_come(self) -> bool:
        with suppress(OSError):  # There is nothing to read.
            if signal.SIGTERM in self._reader.recv(4096):
                self._has_come = True
        return self._has_come

    def is_fatal(self) -> bool:
        """Say whether the owner has to `end_process`, as the program has no handler of its own."""
        return self.has_come() and signal.getsignal(signal.SIGTERM) == self._handle

    def end_process(self) -> None:
        """End the process as the signal would have. Any thread may call this, unlike `signal.signal`."""
        ctypes.CDLL(None).signal(int(signal.SIGTERM), None)
        os.kill(os.getpid(), signal.SIGTERM)

    def close(self) -> None:
        if self in _open:
            _open.remove(self)
            signal.set_wakeup_fd(-1)
            if signal.getsignal(signal.SIGTERM) == self._handle:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self._reader.close()
        self._writer.close()

    def _handle(self, *_: object) -> None:
        self._has_come = True


def _close_in_child() -> None:
    """Stop listening in a forked worker, which would ignore the signal and pass it on as its parent's."""
    for listener in list(_open):
        listener.close()


os.register_at_fork(after_in_child=_close_in_child)
