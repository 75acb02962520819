"""Downloads, from a local HTTP server."""

import hashlib
import http.server
import io
import tarfile
import threading
from dataclasses import replace
from functools import partial

import pytest

from ppl_meta import InputError
from ppl_meta.data import benchmarks
from ppl_meta.data.cache import RemoteFile
from tests.data.benchmark_files import (
    write_file,
    write_official_cifar,
)


@pytest.fixture
def server(tmp_path):
    (tmp_path / "served").mkdir()
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as http_server:
        threading.Thread(target=http_server.serve_forever, daemon=True).start()
        yield tmp_path / "served", f"http://127.0.0.1:{http_server.server_port}"
        http_server.shutdown()


def test_download_is_cached_only_if_checksum_matches(server, tmp_path, monkeypatch):
    monkeypatch.setenv("PPL_META_CACHE", str(tmp_path / "cache"))
    served_directory, url = server
    write_official_cifar(tmp_path, "fc100")
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        archive.add(tmp_path / "cifar-100-python", "cifar-100-python")
    archive_bytes = buffer.getvalue()
    download = RemoteFile("set.tar.gz", f"{url}/set", f"md5:{hashlib.md5(archive_bytes).hexdigest()}")
    load = replace(benchmarks.fc100, downloads=(download,))
    for content in (None, b"<html>quota exceeded</html>", archive_bytes[:-100]):
        if content:
            write_file(served_directory / "set", content)
        with pytest.raises(InputError, match=r"manually to .*set\.tar\.gz"):
            load(None)
        assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    write_file(served_directory / "set", archive_bytes)
    assert len(load(None).test.classes) == 20
