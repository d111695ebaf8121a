"""Checks of `warmpod doctor` that need no node."""

import os
import sys

import pytest

from warmpod.installer.doctor import checklist
from warmpod.installer.doctor.findings import Verdict


@pytest.fixture
def python_check(node):
    settings = node.changed(containerd=f"{node.run_dir}/absent.sock")
    checks = checklist.prerequisites(settings, os.environ["PATH"])
    return next(check for check in checks if check.name == "Python")


def test_python_with_every_call_passes(python_check):
    assert python_check.run().verdict is Verdict.OK


def test_python_without_pidfd_open_is_named_with_the_fix(python_check, monkeypatch):
    monkeypatch.delattr(os, "pidfd_open")

    result = python_check.run()

    assert result.verdict is Verdict.FAIL
    assert result.detail.endswith(f"{sys.executable} lacks os.pidfd_open")
    assert "the distribution's own Python" in result.fix
