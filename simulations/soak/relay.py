"""A link between two ports of this machine that can be cut or stalled."""

import select
import socket
import socketserver
import threading
from contextlib import suppress


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = allow_reuse_address = True
    block_on_close = False

    def __init__(self, port: int, target: int) -> None:
        super().__init__(("127.0.0.1", port), _Carrier)
        self.target, self.is_cut, self.is_flowing = target, False, threading.Event()
        self.is_flowing.set()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def server_close(self) -> None:
        self.is_cut = True
        self.shutdown()
        super().server_close()


class _Carrier(socketserver.BaseRequestHandler):
    server: Relay

    def handle(self) -> None:
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server.target)) as far:
            other = {far: self.request, self.request: far}
            for end in other:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while not self.server.is_cut:
                for ready in select.select(list(other), [], [], 0.1)[0]:
                    self.server.is_flowing.wait()
                    if not (data := ready.recv(1 << 16)):
                        return
                    other[ready].sendall(data)
