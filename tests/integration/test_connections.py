"""No command attempts a network connection, except to download the face networks.

The commands run in a network namespace with only loopback, whose kernel counters record every attempt, including
those of native code.
"""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from deployment import start_host

import bigface
from bigface.photos.weights import SFACE, YUNET

COMMANDS = """
demo
ingest photos faces
ingest photos on-workers --workers 1
train faces model
identify model photos --draw drawn
verify model photos/a/0.jpg photos/b/0.jpg
enroll model photos/a/0.jpg --person new
transform model faces embeddings.parquet
evaluate faces --folds 2 --report evaluation.html
compare faces --folds 2 --methods auto,srda
audit faces --report audit.html
run job.toml
run job.toml --force
rollback models
erase job.toml c
rename faces a z
remove faces b
info faces
check faces
compact faces
"""

SCRIPT = """
import os, sys
from pathlib import Path
from hub import serve_files
from bigface.cli import main

with serve_files({path.name: path.read_bytes() for path in Path(sys.argv[1]).glob("*.onnx")}) as hub:
    os.environ["HF_ENDPOINT"] = hub.url
    for line in sys.argv[2:]:
        assert main(line.split()) in (0, 3), line
Path("requests").write_text(" ".join(hub.requests))
"""


def count_connection_attempts(host):
    """Return the IPv4 and IPv6 counts of unroutable packets, and of UDP datagrams such as DNS queries on loopback."""
    output = host.run_command("nstat", "--ignore", "--noupdate", "--zeros").stdout
    counter_names = ("IpOutNoRoutes", "Ip6OutNoRoutes", "UdpOutDatagrams", "Udp6OutDatagrams")
    return [int(fields[1]) for fields in map(str.split, output.splitlines()) if fields[0] in counter_names]


@pytest.fixture
def isolated_host(tmp_path):
    with start_host(tmp_path / "home") as host:
        assert "CI" not in host.environment
        host.environment["PYTHONPATH"] += os.pathsep + str(Path(bigface.__file__).parents[1])
        yield host


def test_no_command_opens_a_connection_except_the_model_download(isolated_host, lfw, networks, cli):
    lines = COMMANDS.strip().splitlines()
    listed_commands = re.findall(r"^  (\S+)", cli("--help").out.partition("Commands:")[2], re.MULTILINE)
    assert {line.split()[0] for line in lines} == set(listed_commands)
    images_by_identity = [sorted(directory.iterdir()) for directory in sorted(lfw.iterdir())]
    multi_image_identities = [image_paths for image_paths in images_by_identity if len(image_paths) > 1]
    for label, image_paths in zip("abcd", multi_image_identities, strict=False):
        (isolated_host.directory / "photos" / label).mkdir(parents=True)
        for index, image_path in enumerate(image_paths[:4]):
            shutil.copy(image_path, isolated_host.directory / f"photos/{label}/{index}.jpg")
    (isolated_host.directory / "job.toml").write_text('source = "photos"\nstore = "nightly"\nmodels = "models"\n')

    isolated_host.run_command(sys.executable, "-c", SCRIPT, networks, *lines)

    assert count_connection_attempts(isolated_host) == [0, 0, 0, 0]
    requests = (isolated_host.directory / "requests").read_text().split()
    assert [request.rpartition("/")[2] for request in requests] == [YUNET.name, SFACE.name]
    assert not (isolated_host.directory / "intel").exists()  # OpenVINO's telemetry would create it.
