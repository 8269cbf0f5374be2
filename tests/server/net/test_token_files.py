"""Tokens that are given as files: to daemons, to commands and to `connect`."""

import json

import pytest
import typer
from typer.testing import CliRunner

import feedline
from feedline._service.credentials import Credentials
from feedline_server.cli.access_options import access_settings
from feedline_server.cli.options import flag_group
from tests.harness.certificates import variables
from tests.harness.locked import FILES, GRAPH, READ_TOKEN, TOKEN, WRONG_TOKEN, read
from tests.harness.service import Daemon, feedline_says


@pytest.fixture
def files(tmp_path):
    for name, text in {"token": f"{TOKEN}\n", "read-token": f"{READ_TOKEN}\r\n"}.items():
        (tmp_path / name).write_text(text)
    return tmp_path / "token", tmp_path / "read-token"


def parsed(*flags, **settings):
    """The access that a daemon with these flags and variables would have."""
    app, found = typer.Typer(), []

    @app.command()
    @flag_group("access", access_settings)
    def daemon(access):
        found.append(access)

    CliRunner().invoke(app, list(map(str, flags)), env=variables(**settings), catch_exceptions=False)
    return found[0]


def resolved(monkeypatch, argument=None, **settings):
    """The token of `connect(token=argument)` under these variables."""
    for name, value in variables(**settings).items():
        monkeypatch.setenv(name, value)
    return Credentials.resolve(argument).token


def test_the_files_are_read_without_their_line_ends(files, monkeypatch):
    by_flags = parsed("--token-file", files[0], "--read-token-file", files[1])
    assert (by_flags.token, by_flags.read_token) == (TOKEN, READ_TOKEN)
    assert parsed(token_file=files[0], read_token_file=files[1]) == by_flags
    assert resolved(monkeypatch, token_file=files[1]) == READ_TOKEN


def test_a_flag_or_an_argument_overrides_the_other_forms_variable(files, monkeypatch):
    assert parsed("--token", TOKEN, token_file="/missing").token == TOKEN
    assert parsed("--token-file", files[0], token=WRONG_TOKEN).token == TOKEN
    assert resolved(monkeypatch, TOKEN, token_file="/missing") == TOKEN
    assert resolved(monkeypatch, "", token_file="/missing") is None


def test_an_empty_variable_stands_for_nothing(files, monkeypatch):
    assert parsed(token="", token_file=files[0]).token == parsed(token=TOKEN, token_file="").token == TOKEN
    assert resolved(monkeypatch, token="", token_file=files[0]) == TOKEN
    assert resolved(monkeypatch, token=TOKEN, token_file="") == TOKEN


def test_both_forms_at_once_are_refused(files, monkeypatch):
    with pytest.raises(feedline.ArgumentError, match="--token and --token-file are both given"):
        parsed("--token", TOKEN, "--token-file", files[0])
    with pytest.raises(feedline.ArgumentError, match="FEEDLINE_READ_TOKEN and FEEDLINE_READ_TOKEN_FILE are both"):
        parsed(token=TOKEN, read_token=READ_TOKEN, read_token_file=files[1])
    with pytest.raises(feedline.ArgumentError, match="FEEDLINE_TOKEN and FEEDLINE_TOKEN_FILE are both given"):
        resolved(monkeypatch, token=TOKEN, token_file=files[0])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b" \n", "is empty"),
        (f"{TOKEN}\n{READ_TOKEN}\n".encode(), "without spaces"),
        (b"\xff" + TOKEN.encode(), "ASCII"),
        (TOKEN.encode() * 1000, "1 to 4,096"),
    ],
    ids=["missing", "empty", "blank", "two lines", "binary", "long"],
)
def test_a_bad_file_is_named_and_not_quoted(content, cause, tmp_path, monkeypatch):
    path = tmp_path / "secret"
    if content is not None:
        path.write_bytes(content)
    attempts = {
        "--token-file": lambda: parsed("--token-file", path),
        "FEEDLINE_READ_TOKEN_FILE": lambda: parsed(token=WRONG_TOKEN, read_token_file=path),
        "FEEDLINE_TOKEN_FILE": lambda: resolved(monkeypatch, token_file=path),
    }
    for setting, attempt in attempts.items():
        with pytest.raises(feedline.ArgumentError, match=cause) as refusal:
            attempt()
        assert f"{path} ({setting})" in str(refusal.value) and TOKEN not in str(refusal.value)


def test_a_token_in_place_of_its_path_is_not_quoted():
    with pytest.raises(feedline.ArgumentError, match="the file that --token-file names: No such file") as refusal:
        parsed("--token-file", TOKEN)
    assert TOKEN not in str(refusal.value)


@pytest.mark.slow
def test_a_service_and_its_callers_on_files_alone(files, tmp_path, monkeypatch):
    (data := tmp_path / "data").mkdir()
    for number, content in enumerate(FILES):
        (data / f"{number}.jpg").write_bytes(content)
    (tmp_path / "graph.json").write_text(json.dumps(GRAPH))
    settings = variables(token_file=files[0], read_token_file=files[1], port=0, data_root=data, state_dir=tmp_path)
    with Daemon("serve", "--device", "cpu", env=settings) as service:
        url = service.wait_for(r"serving at (\S+);")[1]
        register = "register", "files", tmp_path / "graph.json", "--control", url
        assert "needs a token" in feedline_says(*register, status=1)
        assert "read-only" in feedline_says(*register, status=1, FEEDLINE_TOKEN_FILE=str(files[1]))
        assert "6 samples" in feedline_says(*register, "--token-file", files[0])
        monkeypatch.setenv("FEEDLINE_TOKEN_FILE", str(files[1]))
        assert read(feedline.connect(url)) == FILES
        assert TOKEN not in service.log and READ_TOKEN not in service.log
