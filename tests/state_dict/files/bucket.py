# Copyright 2026 The Accelerate state-dict fork authors.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     http://www.apache.org/licenses/LICENSE-2.0
#
# Unless required by applicable law or agreed to in writing, software
# distributed under the License is distributed on an "AS IS" BASIS,
# WITHOUT WARRANTIES OR CONDITIONS OF ANY KIND, either express or implied.
# See the License for the specific language governing permissions and
# limitations under the License.
"""A real S3 server on loopback, which counts what it sends and can be made to fail."""

import logging
import os
import socket
import threading
import uuid
from collections import Counter

import pytest


class Bucket:
    def __init__(self, app):
        self.app, self.url = app, f"s3://test-{uuid.uuid4().hex}"
        # The bytes of objects that were sent, by the client's access key.
        self.sent = Counter()
        # Gets each request's method and path. It may return an HTTP status, "drop", or "cut" to end the body early.
        self.fault = lambda method, path: None
        # moto's objects are not safe to read from several threads.
        self.lock = threading.Lock()

    def __call__(self, environ, start_response):
        fault = self.fault(environ["REQUEST_METHOD"], environ["PATH_INFO"])
        if isinstance(fault, int):
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            code = {403: "AccessDenied", 500: "InternalError", 503: "SlowDown"}[fault]
            start_response(f"{fault} {code}", [("Content-Type", "application/xml")])
            return [f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()]
        with self.lock:
            body = b"".join(self.app(environ, start_response))
            if "HTTP_RANGE" in environ:
                self.sent[environ["HTTP_AUTHORIZATION"].partition("Credential=")[2].partition("/")[0]] += len(body)
        return self._broken(environ, body[: len(body) // 2] if fault == "cut" else None) if fault else [body]

    def _broken(self, environ, start):
        """The server has done what was asked, and the client does not get the whole reply."""
        if start:
            yield start
        environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)


def serve_bucket(monkeypatch):
    moto, s3fs = pytest.importorskip("moto.server"), pytest.importorskip("s3fs")
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    bucket = Bucket(moto.create_backend_app("s3"))
    server = make_server("127.0.0.1", 0, bucket, threaded=True)
    endpoint = f"http://127.0.0.1:{server.port}"
    # No client, here or in a launched process, may find real credentials or reach any other host.
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    settings = {"ENDPOINT_URL": endpoint, "ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test", "MAX_ATTEMPTS": "2"}
    settings |= {"EC2_METADATA_DISABLED": "true", "CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull}
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    s3fs.S3FileSystem.clear_instance_cache()
    bucket.fs = s3fs.S3FileSystem(use_listings_cache=False)
    assert bucket.fs.s3.meta.endpoint_url == endpoint
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        bucket.fs.mkdir(bucket.url)
        yield bucket
    finally:
        server.shutdown()
        server.server_close()
        s3fs.S3FileSystem.clear_instance_cache()
