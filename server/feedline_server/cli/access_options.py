"""The flags that say who may call a daemon, and what a command shows when it calls one."""

from dataclasses import fields
from typing import Annotated, Any

import typer

import feedline
from feedline._service.credentials import check_token, pem_path, token_in_file
from feedline._service.rest import DEFAULT_URL
from feedline.errors import ArgumentError
from feedline_server.cli.options import Control, flag
from feedline_server.net.access import Access


def _file_flag(name: str, help: str) -> Any:
    return flag(name, help, metavar="FILE", callback=lambda path: path and pem_path(f"--{name}", path))


def _token_flag(name: str, help: str) -> Any:
    def check(token: str | None) -> str | None:
        return None if token is None else check_token(f"--{name}", token)

    return flag(name, f"{help} Prefer the variable: other users can see a flag.", metavar="TOKEN", callback=check)


def _token_file_flag(name: str) -> Any:
    return flag(f"{name}-file", f"A file that holds the value of --{name}.", metavar="FILE")


def _chosen_token(context: typer.Context, name: str, token: str | None, path: str | None) -> str | None:
    """The token of the parameter `name`, or of its file. As everywhere, a flag overrides a variable."""

    def given_as(parameter: str) -> str:
        source = context.get_parameter_source(parameter)
        is_variable = source is not None and source.name == "ENVIRONMENT"
        return f"FEEDLINE_{parameter.upper()}" if is_variable else f"--{parameter.replace('_', '-')}"

    if path is None:
        return token
    of_token, of_file = given_as(name), given_as(f"{name}_file")
    if token is not None:
        if of_token.startswith("--") == of_file.startswith("--"):
            raise ArgumentError(f"{of_token} and {of_file} are both given. Keep one of them.")
        if of_token.startswith("--"):
            return token
    return token_in_file(of_file, path)


_TokenFile = Annotated[str | None, _token_file_flag("token")]
_CaCert = Annotated[str | None, _file_flag("ca-cert", "The authority that signed the service's certificates.")]
_ClientCert = Annotated[str | None, _file_flag("client-cert", "The certificate to show, for mutual TLS.")]
_ClientKey = Annotated[str | None, _file_flag("client-key", "The key of --client-cert, if it is not in that file.")]


def access_settings(
    context: typer.Context,
    token: Annotated[str | None, _token_flag("token", "Callers must show this, and may then do everything.")] = None,
    token_file: _TokenFile = None,
    read_token: Annotated[
        str | None, _token_flag("read-token", "A second token, which only lets trainers read.")
    ] = None,
    read_token_file: Annotated[str | None, _token_file_flag("read-token")] = None,
    insecure: Annotated[bool, flag("insecure", "Serve the network without a token.")] = False,
    tls_cert: Annotated[str | None, _file_flag("tls-cert", "Serve over TLS, with this certificate.")] = None,
    tls_key: Annotated[str | None, _file_flag("tls-key", "The key of --tls-cert, if it is not in that file.")] = None,
    client_ca: Annotated[
        str | None, _file_flag("client-ca", "Callers must show a certificate that this authority signed.")
    ] = None,
    ca_cert: _CaCert = None,
    client_cert: _ClientCert = None,
    client_key: _ClientKey = None,
    control_name: Annotated[str | None, flag("control-name", "For the workers of `serve`.", hidden=True)] = None,
) -> Access:
    token = _chosen_token(context, "token", token, token_file)
    read_token = _chosen_token(context, "read_token", read_token, read_token_file)
    given = locals()
    return Access(**{field.name: given[field.name] for field in fields(Access)})


def connected_client(
    context: typer.Context,
    control: Control = DEFAULT_URL,
    token: Annotated[str | None, _token_flag("token", "The service's token, or its read-only one.")] = None,
    token_file: _TokenFile = None,
    ca_cert: _CaCert = None,
    client_cert: _ClientCert = None,
    client_key: _ClientKey = None,
) -> feedline.Client:
    token = _chosen_token(context, "token", token, token_file)
    return feedline.connect(control, token=token, ca_cert=ca_cert, client_cert=client_cert, client_key=client_key)
