"""The result of one check."""

import enum
from dataclasses import dataclass, field
from typing import Any


class Status(enum.StrEnum):
    ok = "ok"
    skipped = "skipped"
    warning = "warning"
    failed = "failed"


@dataclass(frozen=True)
class Finding:
    name: str
    status: Status
    detail: str
    values: dict[str, Any] = field(default_factory=dict)  # what `detail` says, for programs

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "status": self.status, "detail": self.detail, **self.values}
