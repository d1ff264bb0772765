"""Writes and checks `verdict.json`, the result of a data validation stage.

The file has no timestamp, because later stages hash it: equal data must give an equal file.
"""

from pathlib import Path

from pydantic import BaseModel

from trimtab.errors import DataError
from trimtab.utils.files import read_json, write_json
from trimtab.utils.hashing import digest_path

VERDICT_NAME = "verdict.json"
DOCS_NAME = "docs"


class Finding(BaseModel):
    """Holds the result of one expectation."""

    passed: bool
    expectation: str
    description: str
    observed: str
    examples: list[str] = []


def write_verdict(folder: Path, subject: Path, findings: dict[str, Finding]) -> None:
    """Writes the findings to `folder`, then raises a DataError if any of them failed.

    Args:
        folder: The report folder of the validation.
        subject: The file or folder that was validated. Its hash is stored.
        findings: The results, by the name of their check.
    """
    failed = {name: finding for name, finding in findings.items() if not finding.passed}
    checks = {name: finding.model_dump() for name, finding in findings.items()}
    verdict = {"passed": not failed, "subject": digest_path(subject), "checks": checks}
    write_json(folder / VERDICT_NAME, verdict)
    if not failed:
        return
    lines = [f"Validation of the {folder.name} failed."]
    for name, finding in failed.items():
        lines.append(f"- {name} ({finding.expectation}): {finding.description}")
        lines += [f"    {line}" for line in (f"Found: {finding.observed}", *finding.examples)]
    lines.append(f"Data Docs: {folder / DOCS_NAME / 'index.html'}")
    raise DataError("\n".join(lines))


def require_passed(folder: Path, subject: Path) -> None:
    """Raises a DataError unless the verdict in `folder` passed the current contents of `subject`.

    This protects a stage that is run by hand, outside the pipeline's order.
    """
    verdict = read_json(folder / VERDICT_NAME)
    if not verdict.get("passed") or verdict.get("subject") != digest_path(subject):
        raise DataError(
            f"{subject} has not passed validation as it is now. "
            f"Run `trimtab stage validate_{folder.name}`."
        )
