"""The text of feedline/ops.pyi, by which editors and type checkers know the classes that are made at run time."""

from feedline._porting.classes import class_paths, members


def ops_stub(notice: str) -> str:
    imports = [f"from feedline._porting.classes import {name} as {name}" for name in ("Compose", "Operator")]
    return "\n".join([f"# {notice}", "", *imports, "", *_group("")]).rstrip() + "\n"


def _group(group: str) -> list[str]:
    """A group is a module, which one file can show only as a class."""
    names = sorted(members(group))
    paths = {name: f"{group}.{name}".lstrip(".") for name in names}
    lines = [f"class {name}(Operator): ..." for name in names if paths[name] in class_paths()]
    for name in (name for name in names if paths[name] not in class_paths()):
        lines += [""] * bool(lines) + [f"class {name}:", *(line and f"    {line}" for line in _group(paths[name]))]
    return lines
