"""No temporary data outlives a process, however it ends."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from bigface.cli.signals import raise_on_termination
from bigface.storage.temporary import DeletionGuard, create_temporary_directory

# It blocks once the source's embeddings have been unpacked into the temporary directory.
BLOCKING_INGEST_SCRIPT = """
import sys, time
import bigface
from bigface.ingestion.array_ingester import ArrayIngester

def block_ingest(*_):
    try:
        print("unpacked", flush=True)
        time.sleep(60)
    finally:
        print("unwound", flush=True)

ArrayIngester.ingest_rows = block_ingest
if sys.argv[1] == "cli":
    from bigface.cli import main
    sys.exit(main(["ingest", "embeddings.npz", "faces"]))
bigface.ingest("embeddings.npz", "faces")
"""


@pytest.mark.parametrize(
    ("interface", "signal_number", "expected_code"),
    [
        ("cli", signal.SIGTERM, 143),
        ("cli", signal.SIGHUP, 129),
        ("cli", signal.SIGKILL, -9),
        ("python", signal.SIGTERM, -15),
    ],
)
def test_signal_leaves_no_temporary_files(interface, signal_number, expected_code, tmp_path):
    np.savez_compressed(tmp_path / "embeddings.npz", X=np.random.default_rng(0).random((40, 8)), y=np.arange(40) // 4)
    temporary_directory = tmp_path / "temporary"
    temporary_directory.mkdir()
    with subprocess.Popen(
        [sys.executable, "-c", BLOCKING_INGEST_SCRIPT, interface],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(temporary_directory)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # The tests may run under nohup.
    ) as process:
        assert process.stdout.readline() == "unpacked\n"
        assert any(path.is_file() for path in temporary_directory.rglob("*"))
        os.killpg(process.pid, signal_number)
        # The watchdog shares stderr, so this also waits for it.
        stdout, stderr = process.communicate(timeout=60)
    assert (process.returncode, stderr) == (expected_code, "")
    assert ("unwound" in stdout) == (expected_code > 0)
    assert not list(temporary_directory.iterdir())


def test_temporary_paths_are_private_and_deleted(tmp_path):
    with create_temporary_directory() as directory:
        (directory / "embeddings").write_bytes(b"1")
        assert directory.stat().st_mode & 0o077 == 0
    guard = DeletionGuard(tmp_path / "temporary")
    guard.path.write_bytes(b"1")
    del guard
    assert not directory.exists()
    assert not (tmp_path / "temporary").exists()


def test_ignored_signal_stays_ignored_and_handlers_are_restored():
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    sighup_handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with raise_on_termination():
            assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    finally:
        signal.signal(signal.SIGHUP, sighup_handler)
    assert signal.getsignal(signal.SIGTERM) == sigterm_handler
