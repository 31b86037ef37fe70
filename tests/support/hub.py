"""A mock of Hugging Face, on loopback."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_MAIN_COMMIT = "0" * 40


class _HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self._send_headers()

    def do_GET(self):
        self.server.requests.append(self.path)
        fault = self.server.faults.pop(0) if self.server.faults else None
        if isinstance(fault, int):
            self.send_error(fault)
            return
        data = self._send_headers()
        if data is not None:
            self.wfile.write(data[: len(data) // 2] if fault == "truncate" else data)

    def _send_headers(self):
        """Send the response headers, and return the file's bytes. Send 404 and return None if there is none."""
        self.server.request_headers.append(self.headers)
        *_, revision, file_name = self.path.split("/")
        data = self.server.files.get(file_name)
        if data is None or (self.server.has_only_main and revision != "main"):
            self.send_error(404)
            return None
        self.send_response(200)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("ETag", f'"{hashlib.sha256(data).hexdigest()}"')
        self.send_header("X-Repo-Commit", _MAIN_COMMIT if revision == "main" else revision)
        self.end_headers()
        return data

    def log_message(self, *_):
        pass


@contextmanager
def serve_files(files):
    """Yield a server for ``files``, which maps file names to bytes.

    Each entry of the server's ``faults``, a status code or "truncate", makes one download fail.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _HubHandler) as server:
        server.files = files
        server.requests = []
        server.request_headers = []
        server.faults = []
        server.has_only_main = False
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
