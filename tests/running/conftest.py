import socketserver
import ssl
import subprocess
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.running.running import serving


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.requests.append(f"{self.command} {self.path}")
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body, headers = self.server.pages.get(self.path, (None, {}))
        self.send_response(404 if body is None else 200)
        for name, value in {"Content-Length": len(body or b""), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if body and self.command != "HEAD" else b"")

    do_HEAD = do_POST = do_PUT = do_DELETE = do_GET

    def log_message(self, *args):
        pass


def _web_server(context=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if context:
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.requests, server.pages = [], {"/": (b"page", {})}
        server.url = f"http{'s' if context else ''}://localhost:{server.server_port}"
        yield serving(server)
        server.shutdown()


@pytest.fixture
def server():
    yield from _web_server()


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    path = tmp_path_factory.mktemp("tls") / "localhost.pem"
    subject = ["-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost"]
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, "-keyout", path, "-out", path]
    subprocess.run(command, check=True, capture_output=True)
    return path


@pytest.fixture
def secure_server(certificate):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    yield from _web_server(context)


class Recorder(socketserver.BaseRequestHandler):
    def handle(self):
        if data := self.request.recv(1024):
            self.server.received.append(data)
            self.request.sendall(b"ok")


@pytest.fixture
def database():
    """A server that speaks something other than HTTP."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Recorder) as server:
        server.received, server.port = [], server.server_address[1]
        yield serving(server)
        server.shutdown()
