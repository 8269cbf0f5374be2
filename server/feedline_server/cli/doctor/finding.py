"""The result of one check."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["ok", "skipped", "warning", "failed"]
    detail: str
    values: dict[str, Any] = field(default_factory=dict)  # what `detail` says, for programs

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "status": self.status, "detail": self.detail, **self.values}
