import os
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.commands.support import Site


@pytest.fixture
def folder(monkeypatch):
    """One that a plain user can reach. No copy may be left in its ``tmp``."""
    folder = Path(os.path.realpath(tempfile.mkdtemp()))
    folder.chmod(0o755)
    (folder / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder / "tmp"))
    monkeypatch.setenv("TMPDIR", str(folder / "tmp"))
    yield folder
    left = list(folder.glob("tmp/saga-overlay-*"))
    shutil.rmtree(folder, ignore_errors=True)
    assert not left


@pytest.fixture(params=["overlay", "copy"])
def site(request, folder):
    return Site(folder, *request.param.split("-"))
