"""The oracle is what a server on this machine receives."""

import select
import socket
import socketserver
import ssl
import sys
import tempfile
from contextlib import suppress

import pytest

from memest.errors import ModelError
from memest.running.network.hosts import Peer
from memest.running.network.outgoing import Outgoing, Policy
from tests.running.conftest import Recorder
from tests.running.running import run_protected, serving, start

# Each defines `send(method)`, which returns the answer's status.
CLIENTS = {
    "urllib": "def send(method): return urllib.request.urlopen(urllib.request.Request(url, method=method)).status",
    "httpx": "def send(method): return httpx.request(method, url).status_code",
    "httpx.AsyncClient": "def send(method): return asyncio.run(httpx.AsyncClient().request(method, url)).status_code",
    "aiohttp": """
async def request(method):
    async with aiohttp.ClientSession() as session, session.request(method, url) as answer:
        return answer.status
def send(method): return asyncio.run(request(method))""",
    "http.client": """
kind = http.client.HTTPSConnection if url.startswith("https") else http.client.HTTPConnection
connection = kind(url.partition("//")[2])
def send(method):
    connection.request(method, "/")
    with connection.getresponse() as answer:
        return answer.read() and answer.status""",
}
GET_THEN_POST = """
print(send("GET"))
try:
    print(send("POST"))
except Exception:
    print("error")
"""


def script(client, url):
    library = pytest.importorskip(client.removesuffix(".AsyncClient")).__name__
    return f"import asyncio, urllib.request, {library}\nurl = {url!r}\n{CLIENTS[client]}\n{GET_THEN_POST}"


@pytest.mark.parametrize("kind", ["server", "secure_server"])
@pytest.mark.parametrize("client", CLIENTS)
def test_every_client_reads_and_none_posts_unless_the_host_is_allowed(tmp_path, request, certificate, client, kind):
    server, variables = request.getfixturevalue(kind), {"SSL_CERT_FILE": str(certificate)}
    finished = run_protected(tmp_path, script(client, server.url), variables, allow_hosts="localhost:1")
    assert server.requests == ["GET /"] and f"Nothing was sent to localhost:{server.server_port}" in finished.notes
    assert (finished.lines[0], finished.lines[-1]) == (
        "200",
        "error" if client in ("aiohttp", "http.client") else "200",
    )

    finished = run_protected(tmp_path, script(client, server.url), variables, allow_hosts=server.url)
    assert server.requests == ["GET /", "GET /", "POST /"] and not finished.notes


def test_uvloop_posts_nothing(tmp_path, server):
    pytest.importorskip("uvloop")
    code = "import uvloop\n" + script("aiohttp", server.url).replace("asyncio.run", "uvloop.run")
    assert run_protected(tmp_path, code).lines[-1] == "error" and server.requests == ["GET /"]


def test_an_allowed_server_may_turn_to_tls_after_a_greeting(tmp_path, certificate):
    class Upgrading(Recorder):
        def handle(self):
            super().handle()
            (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate)
            self.request = context.wrap_socket(self.request, server_side=True)
            super().handle()

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Upgrading) as database:
        serving(database).received, port = [], database.server_address[1]
        code = f"""
            import asyncio, ssl
            async def talk():
                reader, writer = await asyncio.open_connection("localhost", {port})
                writer.write(b"STARTTLS")
                await reader.read(2)
                await writer.start_tls(ssl.create_default_context(), server_hostname="localhost")
                writer.write(b"SELECT")
                await reader.read(2)
            asyncio.run(talk())
        """
        run_protected(tmp_path, code, {"SSL_CERT_FILE": str(certificate)}, allow_hosts=f"localhost:{port}")
        database.shutdown()
    assert database.received == [b"STARTTLS", b"SELECT"]


class Tunnel(socketserver.StreamRequestHandler):
    def handle(self):
        target = self.request.recv(1024).split()[1].decode()
        with socket.create_connection(("127.0.0.1", int(target.partition(":")[2]))) as far, suppress(OSError):
            self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {far: self.request, self.request: far}
            while data := (ready := select.select(other, [], [])[0][0]).recv(65536):
                other[ready].sendall(data)


def test_behind_a_proxy_it_is_the_far_host_that_counts(tmp_path, secure_server, certificate):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as proxy:
        port = serving(proxy).server_address[1]
        code = script("http.client", secure_server.url).replace(
            "connection = kind(", f"connection = kind('localhost', {port}); connection.set_tunnel("
        )
        for allowed in (f"localhost:{port}", secure_server.url):
            run_protected(tmp_path, code, {"SSL_CERT_FILE": str(certificate)}, allow_hosts=allowed)
        proxy.shutdown()
    assert secure_server.requests == ["GET /", "GET /", "POST /"]


@pytest.mark.parametrize("workers", ["joblib.Parallel(2)", "multiprocessing.get_context('forkserver').Pool(2)"])
def test_workers_in_new_interpreters_are_protected_alike(tmp_path, server, workers):
    pytest.importorskip("joblib")
    call = "(joblib.delayed(work)(each) for each in 'ab')" if "joblib" in workers else ".map(work, 'ab')"
    code = f"""
        import joblib, multiprocessing, os, urllib.request
        def work(name):
            open("train.log", "a").write(name)
            return urllib.request.urlopen({server.url!r}, b"loss").status, urllib.request.urlopen({server.url!r}).read()
        if __name__ == "__main__":
            os.environ["PYTHONPATH"] = "elsewhere"
            print(*set({workers}{call}), "a" in open("train.log").read() or "b" in open("train.log").read())
    """
    finished = run_protected(tmp_path, code)
    assert finished.lines == ["(200, b'page') True"] and server.requests == ["GET /", "GET /"]
    assert "Nothing was sent" in finished.notes


PYTHON_CLIENT = """
import socket
with socket.create_connection(("localhost", {port})) as connection:
    connection.sendall(b"DROP TABLE runs")
    print(connection.recv(2))
"""
NATIVE_CLIENT = """
import ctypes, struct, sys
libc = ctypes.CDLL(None)
connection, address = libc.socket({family}, 1, 0), {address}
if libc.connect(connection, address, len(address)):
    raise ConnectionError
libc.write(connection, b"DROP TABLE runs", 15)
libc.read(connection, ctypes.create_string_buffer(2), 2)
"""


def native_client(port):
    with start() as process:
        if not process.guard.checks_connections:
            pytest.skip("this system can't check the connections of native code")
    return NATIVE_CLIENT.format(family=2, address=f"struct.pack('H', 2) + struct.pack('!H4B8x', {port}, 127, 0, 0, 1)")


def python_client(port):
    return PYTHON_CLIENT.format(port=port)


def descriptor_client(port):
    return "import os" + python_client(port).replace("connection.sendall(", "os.write(connection.fileno(), ")


@pytest.mark.parametrize("client", [python_client, descriptor_client, native_client])
def test_what_memest_cannot_judge_is_refused_with_the_option_that_allows_it(tmp_path, database, client):
    with pytest.raises(
        ModelError, match=f"connection to .* was refused.* --allow-host localhost:{database.port} allows it"
    ):
        run_protected(tmp_path, client(database.port))
    assert database.received == []
    assert not run_protected(tmp_path, client(database.port), allow_hosts=f"127.0.0.1:{database.port}").notes
    assert database.received == [b"DROP TABLE runs"]


@pytest.mark.skipif(sys.platform != "linux", reason="the address is laid out as on Linux")
@pytest.mark.parametrize("is_native", [False, True])
def test_a_servers_unix_socket_is_refused_too(tmp_path, is_native):
    with tempfile.TemporaryDirectory() as folder, socketserver.UnixStreamServer(f"{folder}/db", Recorder) as server:
        serving(server).received = []
        code = f"import socket; s = socket.socket(socket.AF_UNIX); s.connect('{folder}/db'); s.send(b'DROP'); s.recv(2)"
        if is_native:
            code = native_client(0) and NATIVE_CLIENT.format(family=1, address=f"struct.pack('H', 1) + b'{folder}/db'")
        with pytest.raises(ModelError, match="--allow-host localhost allows it"):
            run_protected(tmp_path, code)
        assert server.received == []
        run_protected(tmp_path, code, allow_hosts="localhost")
        assert len(server.received) == 1
        server.shutdown()


def test_a_datagram_is_dropped(tmp_path):
    with socket.socket(type=socket.SOCK_DGRAM) as statsd:
        statsd.bind(("127.0.0.1", 0))
        code = f"import socket; socket.socket(type=socket.SOCK_DGRAM).sendto(b'loss:1', {statsd.getsockname()})"
        assert "refused" in run_protected(tmp_path, code).notes
        assert not select.select([statsd], [], [], 0)[0]


def test_the_code_may_talk_to_its_own_servers(tmp_path):
    code = """
        import multiprocessing.managers, socket, threading
        listener = socket.create_server(("127.0.0.1", 0))
        def serve():
            while True:
                connection = listener.accept()[0]
                connection.sendall(connection.recv(2))
        threading.Thread(target=serve, daemon=True).start()
        client = socket.create_connection(listener.getsockname())
        client.sendall(b"hi")
        with multiprocessing.get_context("fork").Manager() as manager:
            print(client.recv(2), manager.list([1]))
    """
    code = code.replace("\n        ", "\n") + native_client("listener.getsockname()[1]")
    finished = run_protected(tmp_path, code)
    assert finished.lines == ["b'hi' [1]"] and not finished.notes


def test_native_code_may_talk_to_a_daemon_that_it_started(tmp_path):
    """As MPI does when Lightning asks it for the number of processes."""
    code = """
import os, socket
ports, telling = os.pipe()
if not os.fork():
    os.setsid()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(60)
        os.write(telling, b"%d" % listener.getsockname()[1])
        listener.accept()[0].recv(15)
    os._exit(0)
"""
    assert not run_protected(tmp_path, code + native_client("int(os.read(ports, 5))")).notes


def test_a_probe_of_a_port_where_nothing_listens_is_not_reported(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        code = native_client(unused.getsockname()[1]).replace("raise ConnectionError", "print('nobody')")
        finished = run_protected(tmp_path, code)
    assert finished.lines == ["nobody"] and not finished.notes


def test_without_seccomp_the_known_native_clients_are_refused(tmp_path):
    (tmp_path / "psycopg2.py").write_text("def connect(dsn): print('connected')")
    code, variables = "import psycopg2; psycopg2.connect('host=db')", {"PYTHONPATH": str(tmp_path)}
    code = f"import sys; sys.path.append({str(tmp_path)!r}); {code}"
    with pytest.raises(ModelError, match=r"the server of psycopg2.*--allow-host HOST"):
        run_protected(tmp_path, code, variables, lacking=["seccomp"])
    with pytest.raises(ModelError, match="the server of psycopg2"):
        run_protected(tmp_path, code.replace("=db", "=[::2]"), variables, lacking=["seccomp"], allow_hosts="[::1]:5432")
    assert run_protected(tmp_path, code, variables, lacking=["seccomp"], allow_hosts="db").lines == ["connected"]


def test_trackers_are_switched_off(tmp_path, server):
    (tmp_path / "mocks").mkdir()
    (tmp_path / "mocks/wandb.py").write_text("def init(mode=None): return mode\ndef login(): raise SystemExit(1)")
    (tmp_path / "mocks/mlflow.py").write_text("def set_tracking_uri(uri): raise SystemExit(1)")
    code = f"""
        import os, sys
        sys.path.insert(0, "../mocks")
        import mlflow, wandb
        wandb.login()
        mlflow.set_tracking_uri({server.url!r})
        print(wandb.init(mode="online"), os.environ["WANDB_MODE"], os.environ["MLFLOW_TRACKING_URI"][:6])
    """
    assert run_protected(tmp_path, code, {"MLFLOW_TRACKING_URI": server.url}).lines == ["disabled disabled sqlite"]


def passes(*pieces):
    outgoing = Outgoing(Policy(lambda _: False, lambda *_: None, {}), Peer("example.org", 80))
    try:
        for piece, count in pieces:
            outgoing.check(piece)
            outgoing.sent(count)
    except PermissionError:
        return False
    return True


GET = b"GET /data HTTP/1.1\r\nHost: example.org\r\n\r\n"
QUESTION = b"POST /api/models/me/net/paths-info/main HTTP/1.1\r\nContent-Length: 7\r\n\r\npaths=a"


@pytest.mark.parametrize("request_", [GET, QUESTION])
def test_reads_pass_however_the_socket_splits_them_and_what_follows_is_judged_anew(request_):
    for cut in range(len(request_)):
        split = (request_, cut), (request_[cut:], None)
        assert passes(*split, (GET, None))
        assert not passes(*split, (b"DELETE /data HTTP/1.1\r\n\r\n", None))


@pytest.mark.parametrize(
    "data",
    [
        GET + b"PUT / HTTP/1.1\r\n\r\n",
        b"GET key\r\n",
        b"PRI * HTTP/2.0\r\n\r\n",
        b"\x16\x03\x01" + bytes(60),
        GET + b"\x81",
    ],
    ids=["pipelined", "redis", "http2", "foreign tls", "websocket"],
)
def test_anything_else_is_refused(data):
    assert not passes((data, None))
