"""Real S3 servers, SeaweedFS and MinIO, that listen on one local address, and a fault-injecting proxy."""

import json
import os
import socket
import subprocess
import threading
import time
import urllib.error
import urllib.request
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

BUCKET = "faces"
KEY = "test-key"
SECRET = "test-secret-8c1f"


def _find_free_ports(count, host):
    sockets = [socket.create_server((host, 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in sockets]
    for listener in sockets:
        listener.close()
    return ports


@contextmanager
def run_seaweedfs(directory, host="127.0.0.1"):
    """Run SeaweedFS with the bucket `BUCKET`, and yield the environment variables that configure a client for it."""
    identity = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    services = ("master", "volume", "filer", "s3")
    port_flags = [f"{service}.port{suffix}" for service in services for suffix in ("", ".grpc")]
    ports = dict(zip(port_flags, _find_free_ports(len(port_flags), host), strict=True))
    command = [
        *("weed", "server", "-s3", f"-ip={host}", f"-ip.bind={host}"),
        *(f"-dir={directory}", f"-s3.config={directory}/s3.json"),
        *("-master.telemetry=false", "-master.peers=none", "-s3.port.iceberg=0"),
        *("-master.volumeSizeLimitMB=1000", "-volume.max=100"),
        *(f"-{flag}={port}" for flag, port in ports.items()),
    ]
    with (directory / "log").open("w") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, cwd=directory)
    filer_url = f"http://{host}:{ports['filer.port']}"
    s3_url = f"http://{host}:{ports['s3.port']}"
    try:
        _create_bucket(filer_url, s3_url, server, directory / "log")
        yield {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": s3_url,
        }
    finally:
        server.kill()  # It ignores SIGTERM.
        server.wait()


def _create_bucket(filer_url, s3_url, server, log_path):
    """Create `BUCKET` through the filer, and wait until the S3 endpoint responds."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(300):
        assert server.poll() is None, log_path.read_text()[-2000:]
        try:
            request = urllib.request.Request(f"{filer_url}/buckets/{BUCKET}/ready", b"ready", method="PUT")
            opener.open(request, timeout=10)
            opener.open(s3_url, timeout=10)
        except urllib.error.HTTPError as error:
            if error.url == s3_url:  # The endpoint is up, and rejects anonymous requests.
                return
        except OSError:
            pass
        time.sleep(0.2)
    raise TimeoutError(log_path.read_text()[-2000:])


@contextmanager
def run_minio(directory):
    """Yield the endpoint of a MinIO server, which enforces IAM policies, and a function that runs `mc` on it."""
    port, console_port = _find_free_ports(2, "127.0.0.1")
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(directory),
        "MINIO_ROOT_USER": KEY,
        "MINIO_ROOT_PASSWORD": SECRET,
        "MINIO_UPDATE": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "MINIO_BROWSER": "off",
        "MC_UPDATE": "off",
        "MC_HOST_local": f"http://{KEY}:{SECRET}@127.0.0.1:{port}",
    }
    address_flags = [f"--address=127.0.0.1:{port}", f"--console-address=127.0.0.1:{console_port}"]

    def run_client(*arguments):
        subprocess.run(["mc", *map(str, arguments)], env=environment, check=True, capture_output=True, timeout=100)

    with (directory / "log").open("w") as log:
        command = ["minio", "server", "--quiet", *address_flags, directory / "data"]
        server = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
    try:
        _wait_until_healthy(f"http://127.0.0.1:{port}/minio/health/cluster", server, directory / "log")
        yield f"http://127.0.0.1:{port}", run_client
    finally:
        server.kill()
        server.wait()


def _wait_until_healthy(url, server, log_path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(600):
        assert server.poll() is None, log_path.read_text()[-2000:]
        with suppress(OSError), opener.open(url, timeout=10):
            return
        time.sleep(0.1)
    raise TimeoutError(log_path.read_text()[-2000:])


def make_error_response(status, error_code):
    """Return the (status, headers, body) of an S3 error."""
    return status, {}, f"<Error><Code>{error_code}</Code><Message>As the test asks</Message></Error>".encode()


class _ProxyHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def proxy_request(self):
        content_length = int(self.headers.get("Content-Length", 0))
        self.body = b""
        while len(self.body) < content_length:
            chunk = self.rfile.read(min(1 << 16, content_length - len(self.body)))
            if not chunk:
                break
            self.body += chunk
            time.sleep(self.server.pause)
        self.server.requests.append((self.command, unquote(self.path)))
        status, headers, body = self.server.answer(self) or self.forward()
        self.send_response_only(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = proxy_request

    def forward(self):
        """Send the request upstream, and return the (status, headers, body) of the response."""
        with closing(HTTPConnection(self.server.upstream)) as connection:
            connection.request(self.command, self.path, self.body, dict(self.headers))
            response = connection.getresponse()
            headers = {name: value for name, value in response.getheaders() if name != "Transfer-Encoding"}
            return response.status, headers, response.read()


@contextmanager
def run_proxy(endpoint):
    """Yield a proxy to ``endpoint`` that records each (method, path) in ``requests``.

    Set its ``answer`` to a function that returns a mock response for a request, or None to forward the request.
    Set its ``pause`` to the seconds to sleep after each 64 KiB of an upload.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _ProxyHandler) as server:
        server.upstream = endpoint.removeprefix("http://")
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.requests = []
        server.answer = lambda request: None
        server.pause = 0
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()
