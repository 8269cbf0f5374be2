"""The client of a Feedline service."""

import datetime
import json
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from feedline._arrays.batch import Batch
from feedline._core import timing
from feedline._core.schema import brief, check_value
from feedline._core.settings import check_pipeline_name
from feedline._fetch.bad_samples import BadSample
from feedline._fetch.options import LoaderOptions
from feedline._graph.shipping import with_code
from feedline._graph.user_code import require_same_code
from feedline._loader.check import check_samples
from feedline._loader.loader import Loader
from feedline._loader.rank import Rank
from feedline._runner.runner import Runner
from feedline._service.credentials import Credentials, PathLike
from feedline._service.holds import Hold
from feedline._service.job import JOB_HEADER, claimant
from feedline._service.ranks import known_ranks
from feedline._service.readiness import Wanted, describe, wait_until_ready
from feedline._service.rest import DEFAULT_URL, ControlPlane
from feedline._service.sample_names import look_up
from feedline.errors import ArgumentError
from feedline.pipeline import Pipeline

# How long the control plane gives a preview. A new worker may spend one of these minutes compiling.
PREVIEW_SECONDS = 120

_registered_here: dict[str, dict[str, Wanted]] = {}  # by URL and name


class Client:
    """Registers pipelines and opens loaders and runners. Get one from `connect`."""

    def __init__(
        self,
        url: str | None = None,
        *,
        timeout: float | None = None,
        token: str | None = None,
        ca_cert: PathLike | None = None,
        client_cert: PathLike | None = None,
        client_key: PathLike | None = None,
    ) -> None:
        url = os.environ.get("FEEDLINE_CONTROL", DEFAULT_URL) if url is None else url
        credentials = Credentials.resolve(token, ca_cert, client_cert, client_key)
        self._control = _with_timeout(ControlPlane(url, timing.TIMEOUT, credentials, "if_known"), timeout)
        self._own: dict[str, Wanted] = {}  # the version that it last registered under each name
        self._holds: dict[str, Hold] = {}  # on those

    @property
    def url(self) -> str:
        return self._control.url

    def register(
        self,
        name: str,
        pipeline: Pipeline | Mapping[str, Any] | bytes | str,
        *,
        refresh: bool = True,
        progress: Callable[[int], None] | None = None,
    ) -> dict[str, Any]:
        """Register a pipeline, wait until it is ready, and return its description.

        Args:
            name: What loaders will ask for. This client's own then get the version that is returned here.
            pipeline: A Pipeline, its JSON form as a dictionary or as text, or DALI's serialized bytes.
            refresh: List the data set again. The same graph, files and code keep their version. False takes the
                listing that is stored for this graph, if there is one.
            progress: Called with the number of samples found so far, while a long listing runs.
                By default a terminal shows the number.
        """
        check_pipeline_name(name)
        document, graph = pipeline, None
        if isinstance(pipeline, Pipeline):
            pipeline._require_servable()
            pipeline._share()
            document, graph = pipeline.to_dict(), pipeline._graph
            document = with_code(name, graph, document, self._control, may_wait=refresh) if graph else document
        who = claimant(*known_ranks())
        accepted = self._control.json(
            "PUT",
            f"/v1/pipelines/{name}",
            content=_as_json(document),
            headers={"content-type": "application/json"} | ({JOB_HEADER: json.dumps(who)} if who else {}),
            params={"refresh": refresh, "wait": min(1.0, self._control.timeout / 2)},
        )
        line = _ProgressLine(name)
        try:
            ready = wait_until_ready(self._control, name, Wanted.of(accepted), self._control.timeout, progress or line)
        finally:
            line.clear()
        for warning in ready["warnings"]:
            warnings.warn(f"pipeline '{name}': {warning}", stacklevel=2)
        if graph and any(call.code is not None for call in graph.calls):
            require_same_code(name, ready["code"])
        if ready["version"] != accepted["version"]:  # an earlier one is kept, which has its own source locations
            accepted = describe(self._control, name, Wanted.of(ready), graph=True)
        self._own[name] = _registered_here.setdefault(self.url, {})[name] = Wanted.of(ready)
        self._holds[name] = Hold(self._control, ready)
        return _of_the_version(ready) | {"graph": accepted["graph"]}

    def loader(
        self,
        name: str,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        version: str | None = None,
        batch_size: int | None = None,
        seed: int | None = None,
        last_batch: str = "partial",
        on_error: str = "raise",
        max_bad_share: float | None = None,
        ragged: Iterable[str | int] | str | int = (),
        strings: Iterable[str | int] | str | int = (),
        transport: str = "auto",
        framework: str = "numpy",
        device: Any = None,
        zero_copy: bool | None = None,
        workers: int | None = None,
        helper: bool | None = None,
        timeout: float | None = None,
    ) -> Loader:
        """Open a loader on a registered pipeline. docs/guides/loader.md has the details.

        Args:
            name: The pipeline's name.
            rank: This trainer's number. The default comes from `torch.distributed`, else `RANK`, else
                `jax.distributed`, else is 0.
            world_size: How many trainers share each epoch; likewise, with `WORLD_SIZE` and 1.
            version: The default is the one that this client registered, or else the newest. A job's ranks agree on it.
            batch_size: For this rank. The default is the pipeline's.
            seed: The default is the pipeline's.
            last_batch: A short last step is "partial", or gets masked rows with "pad", or is left out with "drop".
            on_error: A bad sample raises DataError with "raise". With "skip", a masked stand-in takes its row.
            max_bad_share: Skipping gives up when more than this share of the latest 1,000 samples is bad. The default
                is 0.1, or 8 samples if that is more.
            ragged: The outputs, by name or position, to give as lists of samples; True for all.
            strings: Likewise, the outputs of UTF-8 bytes to give as lists of `str`; True for all outputs of bytes.
            transport: "auto" takes the best of "cuda", "shm", "tcp" and "grpc" that works. A named one never falls
                back.
            framework: "numpy", "cupy", "torch" or "jax".
            device: Where the arrays should be, such as "cpu" or "cuda:1". By default they stay where they arrive,
                but CuPy's and JAX's go to the current device. JAX also takes a Device or a Sharding.
            zero_copy: True gives views of the worker's memory even on a GPU, and False never gives views.
            workers: The most workers to read from at once. The default is this rank's share of them, up to 4.
            helper: Whether to receive in a helper process, clear of this one's GIL. The default is to do so for large
                batches over "grpc".
            timeout: The seconds to wait for the service or for one batch. The default is the client's.
        """
        arguments = {key: value for key, value in locals().items() if key != "self"}
        return Loader(self._rank(**arguments))

    def runner(
        self,
        name: str,
        *,
        version: str | None = None,
        layouts: Mapping[str, str] | None = None,
        ragged: Iterable[str | int] | str | int = (),
        strings: Iterable[str | int] | str | int = (),
        framework: str = "numpy",
        device: Any = None,
        timeout: float | None = None,
    ) -> Runner:
        """Open a runner, which has workers run a pipeline on your own samples. See docs/guides/inference.md.

        Args:
            name: The name of a pipeline with at least one `external_source`.
            version: The default is the one that this client registered, or else the newest. The runner stays on it.
            layouts: For inputs whose source declares none, the names of their axes, such as `{"images": "HWC"}`.
            ragged: The outputs, by name or position, to give as lists of samples; True for all.
            strings: Likewise, the outputs of UTF-8 bytes to give as lists of `str`; True for all outputs of bytes.
            framework: "numpy", "cupy", "torch" or "jax".
            device: Where the arrays should be, as for a loader.
            timeout: The seconds that one call may take, with its retries. The default is the client's.
        """
        control = _with_timeout(self._control, timeout)
        return Runner(
            control,
            check_pipeline_name(name),
            version=self._wanted(name, version),
            layouts=layouts,
            ragged=ragged,
            strings=strings,
            framework=framework,
            device=device,
            timeout=control.timeout,
        )

    def run(self, name: str, inputs: Mapping[str, Any] | None = None, /, **arguments: Any) -> Batch:
        """Open a runner with its defaults, call it once with these arguments, and close it."""
        with self.runner(name) as runner:
            return runner(inputs, **arguments)

    def check(
        self,
        name: str,
        version: str | None = None,
        *,
        workers: int | None = None,
        progress: Callable[[int, int], None] | None = None,
    ) -> Iterator[BadSample]:
        """Have the workers take every sample through the pipeline once, and yield the bad ones in the listing's order.

        Args:
            name: The pipeline's name.
            version: The default is the one that this client registered, or else the newest.
            workers: The most workers to use at once, as for a loader.
            progress: Called with how many samples have been checked, and how many there are.
        """
        rank = self._rank(name, version, rank=0, world_size=1, workers=workers, helper=False)
        share = rank.join()
        return check_samples(rank.fetcher("check").open(share), share, progress or (lambda done, total: None))

    def describe(self, name: str, version: str | None = None) -> dict[str, Any]:
        """The description of a pipeline's newest version, or of the one given."""
        path = f"/v1/pipelines/{check_pipeline_name(name)}"
        return _of_the_version(self._control.json("GET", path, params={"version": version}))

    def samples(self, name: str, indices: Any, version: str | None = None) -> list[dict[str, Any] | None]:
        """The `index`, `name` (path or key), `file` (that it is part of) and `label` of each, or None for -1.

        In a mix each has its `source` too. Indices belong to one version. The default is a new loader's, so pass a
        running loader's own.
        """
        return look_up(self._control, name, self._described(name, version, graph=False)["version"], indices)

    def preview(
        self,
        name: str,
        *,
        version: str | None = None,
        count: int = 16,
        start: int = 0,
        epoch: int = 0,
        seed: int | None = None,
    ) -> bytes:
        """A PNG file with a grid of the samples that a trainer gets. docs/guides/preview.md has the details.

        Args:
            name: The pipeline's name.
            version: The default is the one that this client registered, or else the newest.
            count: How many samples, up to 64.
            start: The first one's position in the epoch.
            epoch: The epoch.
            seed: The default is the pipeline's.
        """
        path = f"/v1/pipelines/{check_pipeline_name(name)}/preview.png"
        if version is None and name in self._own:
            own = self._described(name, None, graph=False)
            version, seed = own["version"], own["seed"] if seed is None else seed
        wanted = {"version": version, "count": count, "start": start, "epoch": epoch, "seed": seed}
        return self._control.request("GET", path, self._control.timeout + PREVIEW_SECONDS, params=wanted).content

    def pipelines(self) -> list[dict[str, Any]]:
        """The description of each pipeline's newest version, without graphs and classes."""
        return self._control.json("GET", "/v1/pipelines")

    def versions(self, name: str) -> list[dict[str, Any]]:
        """A pipeline's versions, newest first, with `last_used` and `in_use`, and without graphs and classes."""
        found = self._control.json("GET", f"/v1/pipelines/{check_pipeline_name(name)}/versions")
        return [_of_the_version(each) for each in found]

    def workers(self) -> list[dict[str, Any]]:
        """The workers that are up."""
        return self._control.json("GET", "/v1/workers")

    def loaders(self) -> list[dict[str, Any]]:
        """The loaders that are reading, anywhere, with their recent rates and what limits them."""
        return self._control.json("GET", "/v1/loaders")

    def delete(self, name: str, version: str | None = None) -> None:
        """Delete a pipeline with all its versions, or one version. Running loaders go on while their workers do."""
        self._control.request("DELETE", f"/v1/pipelines/{check_pipeline_name(name)}", params={"version": version})
        for own in (self._own, _registered_here.get(self.url, {})):
            if name in own and version in (None, own[name].version):
                del own[name]
        if name not in self._own:
            self._holds.pop(name, None)

    def prune(
        self,
        name: str | None = None,
        *,
        keep: int = 1,
        older_than: float | datetime.timedelta = 0,
        generated: bool = False,
        dry_run: bool = False,
    ) -> dict[str, list[dict[str, str]]]:
        """Delete old versions that are not in use. Return those that are `deleted`, and those spared as `in_use`.

        A checkpoint does not keep its version. docs/operations/maintenance.md has the details.

        Args:
            name: Only this pipeline.
            keep: How many of each name's newest ready versions stay.
            older_than: Only those last used this many seconds ago.
            generated: Also delete, whole, the names that plugins made up and that are not in use.
            dry_run: Only say what would be deleted.
        """
        seconds = older_than.total_seconds() if isinstance(older_than, datetime.timedelta) else older_than
        rules = {
            "name": None if name is None else check_pipeline_name(name),
            "keep": check_value("keep", keep, "int", minimum=1),
            "older_than": check_value("older_than", seconds, "float", minimum=0),
            "generated": check_value("generated", generated, "bool"),
            "dry_run": check_value("dry_run", dry_run, "bool"),
        }
        return self._control.json("POST", "/v1/prune", params=rules)

    def _rank(self, name: str, version: str | Wanted | None, timeout: float | None = None, **options: Any) -> Rank:
        """The arguments are those of `loader`."""
        control = _with_timeout(self._control, timeout)
        checked = LoaderOptions(timeout=control.timeout, **options)
        return Rank(control, check_pipeline_name(name), self._wanted(name, version), checked)

    def _wanted(self, name: str, version: str | Wanted | None) -> Wanted:
        if isinstance(version, Wanted):  # from a plugin
            return version
        if version is None:
            return self._own.get(name, Wanted())
        return Wanted(check_value("version", version, "str"), is_fixed=True)

    def _described(self, name: str, version: str | Wanted | None, graph: bool = True) -> dict[str, Any]:
        """The version that a loader would start from."""
        return describe(self._control, check_pipeline_name(name), self._wanted(name, version), graph)


def client_for(url: str) -> Client:
    """For a plugin that is given a URL. Its own versions are those that any client of this process has registered."""
    client = connect(url)
    client._own = _registered_here.setdefault(client.url, {})
    return client


def connect(
    url: str | None = None,
    *,
    timeout: float | None = None,
    token: str | None = None,
    ca_cert: PathLike | None = None,
    client_cert: PathLike | None = None,
    client_key: PathLike | None = None,
) -> Client:
    """Return a client of the control plane at `url`. The first call on it makes contact.

    Args:
        url: The default is `FEEDLINE_CONTROL`, or else http://127.0.0.1:8400.
        timeout: The seconds to wait for any one answer, through outages too. The default is 600, but only 3 at an
            address where no control plane has answered yet.
        token: The service's token, or its read-only one. The default is `FEEDLINE_TOKEN`.
        ca_cert: A PEM file with the authority that signed the service's certificates. The default is
            `FEEDLINE_CA_CERT`, or else the public authorities.
        client_cert: A PEM file with the certificate to show for mutual TLS. The default is `FEEDLINE_CLIENT_CERT`.
        client_key: Its key, if that is in another file. The default is `FEEDLINE_CLIENT_KEY`.
    """
    return Client(url, timeout=timeout, token=token, ca_cert=ca_cert, client_cert=client_cert, client_key=client_key)


class _ProgressLine:
    def __init__(self, name: str) -> None:
        self._name = name
        self._shown = False

    def __call__(self, listed: int) -> None:
        if sys.stderr.isatty():
            print(f"Listing '{self._name}': {listed:,} samples\r", end="", file=sys.stderr, flush=True)
            self._shown = True

    def clear(self) -> None:
        if self._shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def _of_the_version(description: dict[str, Any]) -> dict[str, Any]:
    """Without the id that is only for workers, so that a version that is kept has the description that it had."""
    return {key: value for key, value in description.items() if key != "registration"}


def _with_timeout(control: ControlPlane, timeout: Any) -> ControlPlane:
    if timeout is None:
        return control
    return control.with_timeout(check_value("timeout", timeout, "float", minimum=0.001, maximum=1_000_000))


def _as_json(pipeline: Any) -> bytes:
    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            return value.tolist()
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        raise ArgumentError(f"the pipeline holds {brief(value)}, which has no JSON form.")

    if isinstance(pipeline, Mapping):
        pipeline = json.dumps(dict(pipeline), default=plain)
    if not isinstance(pipeline, bytes | str):
        hint = " Call the function to get its Pipeline." if callable(pipeline) else ""
        raise ArgumentError(f"expected a Pipeline or its JSON form, not {brief(pipeline)}.{hint}")
    return pipeline.encode() if isinstance(pipeline, str) else pipeline
