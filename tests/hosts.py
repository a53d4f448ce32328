"""What stands between a client and a registry: nginx, a static host that misbehaves on demand, and a proxy."""

import http.client
import re
import select
import shutil
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from support import ROOT, eventually

NGINX = shutil.which("nginx") or shutil.which("nginx", path=f"/usr/sbin:{ROOT}/.venv/nginx/usr/sbin")
needs_nginx = pytest.mark.skipif(not (NGINX and shutil.which("openssl")), reason="nginx or openssl is not installed")


@contextmanager
def running_nginx(folder, site):
    """`site` listens on 443 with the certificate in /etc/ssl/kerndex; here it gets a free port, and a new one."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-keyout", "key.pem"]
    names = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1", "-out", "cert.pem"]
    subprocess.run(["openssl", "req", "-x509", *key, *names], cwd=folder, check=True, capture_output=True)
    site = site.replace("listen 443", f"listen 127.0.0.1:{port}").replace("/etc/ssl/kerndex", str(folder))
    places = "".join(f"{kind}_temp_path {folder};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    log = f"log_format sizes '$body_bytes_sent'; access_log {folder}/sizes.log sizes;"
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {folder}/pid; events {{}} http {{ {log} {places} {site} }}"
    )

    def listens():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with subprocess.Popen([NGINX, "-e", "stderr", "-c", folder / "nginx.conf"]) as process:
        try:
            eventually(listens)
            yield f"https://127.0.0.1:{port}"
        finally:
            process.terminate()


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def range_of(self, path):
        """The status, body and headers that a static host owes this request."""
        data = path.read_bytes()
        first, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"]).groups())
        if not (part := data[first : last + 1]):
            return 416, b"", {}
        return 206, part, {"Content_Range": f"bytes {first}-{first + len(part) - 1}/{len(data)}"}

    def send_range(self, path):
        status, body, headers = self.range_of(path)
        self.reply(status, body, **headers)

    def relay(self, port):
        """Pass the request on to a port of this machine. Returns the size of the answer."""
        upstream, parts = http.client.HTTPConnection("127.0.0.1", port), urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))) or None
        upstream.request(self.command, f"{parts.path}?{parts.query}", body, {**self.headers, "Host": "localhost"})
        response = upstream.getresponse()
        self.reply(response.status, content := response.read(), **{
            name: value for name, value in response.headers.items() if name.lower() != "content-length"
        })  # fmt: skip
        upstream.close()
        return len(content)

    def tunnel(self, port):
        with socket.create_connection(("127.0.0.1", port)) as upstream:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other, self.close_connection = {upstream: self.connection, self.connection: upstream}, True
            while ready := select.select(list(other), [], [], 30)[0]:
                if not (data := ready[0].recv(1 << 16)):
                    return
                other[ready[0]].sendall(data)

    def log_message(self, *ignored):
        pass


@contextmanager
def hosting(answer):
    """A server on loopback that gives each request to `answer`. Its `seen` has their paths and headers."""

    class Answering(Handler):
        def do_GET(self):
            host.seen.append((self.path, self.headers))
            with suppress(ConnectionError):
                answer(self)

        do_POST = do_CONNECT = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Answering) as host:
        host.seen, host.url, host.handle_error = [], f"http://127.0.0.1:{host.server_port}", lambda *_: None
        threading.Thread(target=host.serve_forever, args=(0.01,)).start()
        try:
            yield host
        finally:
            host.shutdown()
