"""One line of the report."""

from typing import NamedTuple

PASSED, FAILED, ABSENT = "passed", "FAILED", "absent"


class CheckResult(NamedTuple):
    subject: str
    outcome: str
    detail: str
