"""Carries out a Dockerfile's instructions in a folder, in place of `docker build`."""

import json
import os
import re
import shlex
import shutil
import string
import subprocess
import sys
from pathlib import Path

from docker.utils.build import exclude_paths

from tests.deploy.containers import Image, run
from tests.support import ROOT

_FROM_THE_HOST = ["/etc/hosts", "/etc/ld.so.cache", "/etc/nsswitch.conf", "/etc/resolv.conf"]
# All that a build learns of the host's pip: how to reach its index.
_INDEX_SETTINGS = "index-url", "cert", "proxy", "trusted-host"


def stages():
    """Each stage's base, and all of its instructions from the base image on."""
    text = "".join((ROOT / "deploy" / name).read_text() for name in ("Dockerfile", "examples/trainer.Dockerfile"))
    text = re.sub(r"^#.*", "", text, flags=re.M).replace("\\\n", " ")
    found = {}
    for word, rest in re.findall(r"^(\S+) +(.*)", text, re.M):
        if word == "FROM":
            parent, name = rest.split(" AS ")
            base, inherited = found.get(parent, (parent, []))
            found[name] = base, (instructions := list(inherited))
        else:
            instructions.append((word, rest))
    return found


def context_of(checkout):
    """The files that .dockerignore lets through, by the rules of Docker's own client library."""
    patterns = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if not line.startswith("#")]
    paths = exclude_paths(str(checkout), patterns, "deploy/Dockerfile")
    return sorted(path for path in paths if (checkout / path).is_file())


def build(target, folder, leave_out=()):
    """`leave_out` holds commands that are not to be run."""
    context = folder / "context"
    for path in context_of(ROOT):
        (context / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / path, context / path)
    return _build_stage(target, context, leave_out)


def _build_stage(name, context, leave_out=()):
    image = _base_image(context.with_name(name))
    variables, mounts = _way_to_the_index()
    for word, rest in stages()[name][1]:
        match word:
            case "RUN" if rest in leave_out:
                pass
            case "RUN":
                run(image, ["/bin/sh", "-c", rest], read_only=False, environment=variables, mounts=mounts)
            case "COPY":
                *sources, target = rest.split()
                origin = context
                if sources[0].startswith("--from="):
                    origin = _build_stage(sources.pop(0).removeprefix("--from="), context).root
                _copy([origin / path.lstrip("/") for path in sources], image, target)
            case "ENV":
                expanded = string.Template(rest).substitute(image.environment)
                image.environment |= dict(pair.split("=", 1) for pair in shlex.split(expanded))
            case "WORKDIR":
                image.folder = rest
                (image.root / rest[1:]).mkdir(parents=True, exist_ok=True)
            case "USER":
                user, group = map(int, rest.split(":"))
                assert user == group
                image.user = user
            case "ENTRYPOINT":
                image.entrypoint = json.loads(rest)
            case _:
                raise NotImplementedError(f"the tests do not know the instruction {word}")
    return image


def _copy(sources, image, target):
    assert target.endswith("/")
    folder = image.root / os.path.join(image.folder, target)[1:]
    folder.mkdir(parents=True, exist_ok=True)
    for source in sources:
        if source.is_dir():
            shutil.copytree(source, folder, dirs_exist_ok=True)
        else:
            shutil.copy(source, folder)


def _base_image(root):
    """Debian's folders and root's account, and a `python` that has no packages of the tests' environment."""
    for folder in ("base", "etc", "opt", "root", "run", "tmp", "var/cache", "var/lib"):
        (root / folder).mkdir(parents=True)
    (root / "base/python").symlink_to(os.path.realpath(sys.executable))
    (root / "etc/passwd").write_text("root:x:0:0:root:/root:/bin/sh\n")
    (root / "etc/group").write_text("root:x:0:\n")
    for path in filter(os.path.exists, _FROM_THE_HOST):
        shutil.copyfile(path, root / path[1:])
    return Image(root, {"PATH": "/base:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/root", "LANG": "C.UTF-8"})


def _way_to_the_index():
    """The variables and the mounts."""
    listed = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True)
    # The variables' section is listed first, and must win.
    settings = dict(reversed(re.findall(r"^[^.]+\.([\w-]+)='(.*)'$", listed, re.M)))
    variables = {f"PIP_{key.upper().replace('-', '_')}": settings[key] for key in _INDEX_SETTINGS if key in settings}
    variables |= {name: value for name, value in os.environ.items() if name.lower().endswith("_proxy")}
    if "PIP_CERT" not in variables:
        return variables, []
    return variables | {"PIP_CERT": "/tmp/index.pem"}, [(Path(variables["PIP_CERT"]), "/tmp/index.pem", False)]
