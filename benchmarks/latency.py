"""A TCP proxy on the loopback interface that adds latency to a local server."""

import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit


def _forward_bytes(source_socket, target_socket, delay_seconds):
    """Copy the stream until end of file, and delay each received chunk by ``delay_seconds``."""
    buffer = memoryview(bytearray(1 << 20))
    with suppress(OSError):
        while byte_count := source_socket.recv_into(buffer):
            time.sleep(delay_seconds)
            target_socket.sendall(buffer[:byte_count])
        target_socket.shutdown(socket.SHUT_WR)


@contextmanager
def run_latency_proxy(server_url, latency_seconds):
    """Yield the URL of a proxy for ``server_url`` that delays each request by ``latency_seconds``."""
    address = urlsplit(server_url)

    class ProxyHandler(socketserver.StreamRequestHandler):
        disable_nagle_algorithm = True

        def handle(self):
            with socket.create_connection((address.hostname, address.port)) as server_socket:
                threading.Thread(target=_forward_bytes, args=(server_socket, self.request, 0), daemon=True).start()
                _forward_bytes(self.request, server_socket, latency_seconds)

    class ProxyServer(socketserver.ThreadingTCPServer):
        daemon_threads = True
        request_queue_size = 128

    with ProxyServer(("127.0.0.1", 0), ProxyHandler) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_address[1]}"
        proxy.shutdown()
