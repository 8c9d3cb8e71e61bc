"""The line in which `patch` says what it did."""

from typing import Any


class Report(str):
    """What `patch` did, as one line. It is true if anything changed.

    Attributes:
        model: The model's type.
        changed: What was replaced, with a count if there are several.
        unchanged: The notes that follow.
    """

    model: str
    changed: tuple[str, ...]
    unchanged: tuple[str, ...]

    def __new__(cls, model: str, changed: tuple[str, ...], unchanged: tuple[str, ...]) -> "Report":
        start = (
            f"patched {model}: {', '.join(changed)}" if changed else f"changed nothing in {model}"
        )
        report = super().__new__(cls, "; ".join((f"mlx_ops: {start}", *dict.fromkeys(unchanged))))
        report.model, report.changed, report.unchanged = model, changed, unchanged
        return report

    def adding(self, *notes: str) -> "Report":
        return Report(self.model, self.changed, (*self.unchanged, *notes))

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.model, self.changed, self.unchanged

    def __bool__(self) -> bool:
        return bool(self.changed)
