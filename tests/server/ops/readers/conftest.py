import pytest

from feedline_server.ops.readers.fetch import local_files


@pytest.fixture(params=["native", "python"])
def loop(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(local_files, "_FSTAT", 0)
        monkeypatch.setattr(local_files, "_read_rows", None)
    return request.param
