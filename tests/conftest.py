import os
import shutil
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("support")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin at every import

from support import lab as labs  # noqa: E402


def pytest_collection_modifyitems(items):
    for item in items:
        if "lab" in item.fixturenames:
            item.add_marker(pytest.mark.slurm)
            item.add_marker(pytest.mark.timeout(600))


@pytest.fixture(scope="session")
def _cluster():
    if missing := labs.missing():
        reason = f"the test cluster needs {missing}; see the header of sbin/keepstep-lab"
        pytest.fail(reason) if os.environ.get("KEEPSTEP_NEED_SLURM") else pytest.skip(reason)
    # Not under pytest's own folder, which is private and has too long a name for Slurm's sockets.
    folder = Path(tempfile.mkdtemp(prefix="keepstep-lab-", dir="/tmp"))
    folder.chmod(0o755)
    cluster = labs.Lab(folder)
    try:
        cluster.up()
        yield cluster
    finally:
        cluster.down()
        shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def lab(_cluster):
    """A real Slurm with four idle nodes. `lab.home` is a new folder that its user can write to."""
    _cluster.reset()
    yield _cluster
    _cluster.cancel_all()
