"""A real single-node Slurm cluster, on a host that has only loopback."""

import json
import os
import shutil

import pytest
from deployment import DEPLOY, list_tls_files, make_certificates, require_programs, start_host, wait_until
from helpers import write_images

import bigface as bf

SLURM_CONFIG = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={directory}/munge.socket
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
JobCompType=jobcomp/filetxt
JobCompLoc={directory}/jobs.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_interval=1
# Use the declared CPUs and memory, whatever the hardware.
SlurmdParameters=config_overrides
NodeName=localhost CPUs=4 RealMemory=16384
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    require_programs("munged", "slurmctld", "slurmd", "sbatch")
    pytest.importorskip("dask_jobqueue")
    directory = tmp_path_factory.mktemp("slurm")
    with start_host(directory) as node:
        # Slurm resolves names with AI_ADDRCONFIG, for which 127.0.0.1 does not count as having IPv4.
        node.run_command("ip", "address", "add", "127.0.0.2/8", "dev", "lo")
        (directory / "slurm.conf").write_text(SLURM_CONFIG.format(directory=directory))
        node.environment["SLURM_CONF"] = str(directory / "slurm.conf")
        (directory / "munge.key").touch(0o600)
        (directory / "munge.key").write_bytes(os.urandom(128))
        file_flags = (f"--{name}-file={directory}/munge.{name}" for name in ("key", "pid", "seed"))
        node.start_process("munged", "--foreground", "--force", f"--socket={directory}/munge.socket", *file_flags)
        wait_until((directory / "munge.socket").exists)
        node.start_process("slurmctld", "-D")
        node.start_process("slurmd", "-D")
        wait_until(lambda: node.run_command("sinfo", "-h", "-o%T", check=False).stdout.strip() == "idle", 30)
        yield node


@pytest.fixture
def job(tmp_path, synthetic_dataset):
    """The path of a copy of deploy/job.toml, which ends in its [cluster] table. Its source has half of the images."""
    images, labels = synthetic_dataset
    write_images(tmp_path / "data/photos", images[::2], labels[::2])
    shutil.copy(DEPLOY / "job.toml", tmp_path)
    return tmp_path / "job.toml"


def extend_job_file(job, text):
    """Append ``text`` to the job file, and reduce its worker timeout to 60 s."""
    job.write_text(job.read_text().replace('"10m"', '"60s"') + text)


def assert_published(node, job, synthetic_dataset):
    """Assert that the current model is accurate on the held-out images, and that no allocation remains."""
    images, labels = synthetic_dataset
    assert bf.load(job.parent / "data/models").score(images[1::2], labels[1::2]) > 0.9
    wait_until(lambda: not node.run_command("squeue", "-h").stdout, 20)


@pytest.mark.parametrize("protocol", ["tcp", "tls"])
def test_job_submits_its_own_workers(node, job, synthetic_dataset, protocol):
    table = f'[cluster.slurm]\nlog_directory = "{job.parent}/logs"\n'
    if protocol == "tls":
        ca, cert, key = list_tls_files(make_certificates(job.parent / "tls") / "client")
        table = f'tls_ca = "{ca}"\ntls_cert = "{cert}"\ntls_key = "{key}"\n{table}interface = "lo"\n'
    extend_job_file(job, f"workers = 2\n{table}")
    output_path = node.start_process("bigface", "run", job, "--json")
    ports = set()

    def poll_ports_and_exit():
        """Record the listening ports, and return whether the job has exited."""
        ports.update(node.list_open_ports())
        return node.background_processes[-1].poll() is not None

    wait_until(poll_ports_and_exit, 100)
    assert [json.loads(line) for line in output_path.read_text().splitlines()][-1]["status"] == "published"
    assert ports == {6817, 6818}  # slurmctld and slurmd.
    assert_published(node, job, synthetic_dataset)
    logs = [log.read_text() for log in job.parent.glob("logs/*.err")]
    assert len(logs) == 2
    assert all(f"Registered to: {protocol}://127.0.0.1:" in " ".join(log.split()) for log in logs)
    assert (node.directory / "jobs.log").read_text().count("TimeLimit=UNLIMITED") >= 2


@pytest.mark.parametrize(
    ("setting", "message"),
    [('queue = "absent"', "nvalid partition"), ('interface = "lo"', "needs the TLS files"), ('qeue = "all"', "qeue")],
)
def test_invalid_worker_settings_fail_immediately(node, job, setting, message):
    extend_job_file(job, f"[cluster.slurm]\n{setting}\n")
    result = node.run_command("bigface", "run", job, "--json", check=False)
    assert result.returncode == 4
    assert message in json.loads(result.stdout)["error"]
    assert all(json.loads(line) for line in result.stderr.splitlines())


@pytest.mark.parametrize(
    ("site_settings", "table", "expected_time_limit"),
    [
        ({}, 'job_directives_skip = ["--mem"]', "UNLIMITED"),
        ({"walltime": "02:00:00", "interface": "lo"}, "", "120"),
        ({"walltime": "02:00:00"}, 'walltime = "03:00:00"', "180"),
    ],
)
def test_site_and_job_settings_are_merged(node, job, site_settings, table, expected_time_limit):
    (job.parent / "jobqueue.yaml").write_text(json.dumps({"jobqueue": {"slurm": site_settings}}))
    ca, cert, key = list_tls_files(make_certificates(job.parent / "tls") / "client")
    tls = f'tls_ca = "{ca}"\ntls_cert = "{cert}"\ntls_key = "{key}"\n'
    extend_job_file(job, f'{tls}[cluster.slurm]\nlog_directory = "{job.parent}/logs"\n{table}\n')
    result = node.run_command("env", f"DASK_CONFIG={job.parent}/jobqueue.yaml", "bigface", "run", job, "--json")
    assert json.loads(result.stdout)["status"] == "published"
    wait_until(lambda: not node.run_command("squeue", "-h").stdout, 20)
    assert f"TimeLimit={expected_time_limit} " in (node.directory / "jobs.log").read_text().splitlines()[-1]


def test_batch_script_publishes_and_propagates_the_exit_code(node, job, synthetic_dataset):
    images, labels = synthetic_dataset
    log = job.parent / "log"
    tls_directory = make_certificates(job.parent / "tls")
    sbatch_command = ["sbatch", "--wait", f"--output={log}", DEPLOY / "slurm.sh", job, tls_directory]
    assert node.run_command(*sbatch_command, check=False).returncode == 0, log.read_text()
    assert_published(node, job, synthetic_dataset)
    (dask_log,) = node.directory.glob("slurm-*-dask.log")
    assert dask_log.read_text().count("Starting worker compute stream, tls://") >= 1

    # Add the held-out images, each with the label of the previous identity.
    write_images(job.parent / "data/photos", images[11::2], labels[1:-10:2], "wrong")
    assert node.run_command(*sbatch_command, check=False).returncode == 3, log.read_text()
    assert_published(node, job, synthetic_dataset)

    # An invalid job file fails before any worker has joined.
    extend_job_file(job, "unknown_key = 1")
    assert node.run_command(*sbatch_command, check=False).returncode == 2, log.read_text()
