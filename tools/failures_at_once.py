"""A pytest plugin that prints each failure as it happens, since a stopped run has no summary."""

import pytest


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.failed:
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}\n", flush=True)
