"""A scheduler, two workers, a driver and S3 on five hosts, started with the commands of deploy/compose.yaml."""

import json
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import on_host
import pytest
from deployment import (
    DEPLOY,
    connect_hosts,
    get_compose_command,
    list_tls_files,
    make_certificates,
    require_programs,
    start_host,
    wait_until,
)
from helpers import write_images
from oracles import assert_same_distances
from s3_server import BUCKET

import bigface as bf

ON_HOST = [sys.executable, "-m", "on_host"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The running hosts, the scheduler's address, the TLS directory and the job's command."""
    require_programs("weed")
    root_directory = tmp_path_factory.mktemp("hosts")
    tls_directory = make_certificates(root_directory / "tls")
    with ExitStack() as cleanup:
        host_names = ("storage", "driver", "scheduler", "worker-1", "worker-2")
        hosts = [cleanup.enter_context(start_host(root_directory / name)) for name in host_names]
        storage, driver, scheduler, *workers = hosts
        connect_hosts(hosts)
        scheduler_address = f"tls://{scheduler.address}:8786"

        def build_command(service_name, role):
            """Return a service's command, replacing only what Docker supplies: the scheduler's name and the mounts."""
            return [
                argument.replace("tls://scheduler:8786", scheduler_address)
                .replace("/tls/", f"{tls_directory / role}/")
                .replace("/srv/bigface/", f"{driver.directory}/")
                for argument in get_compose_command(service_name)
            ]

        storage.start_process(*ON_HOST, "serve_s3", storage.address)
        scheduler_log = scheduler.start_process(*build_command("scheduler", "scheduler"))
        environment_path = storage.directory / "environment.json"
        s3_environment = json.loads(wait_until(lambda: environment_path.exists() and environment_path.read_text()))
        for host in (driver, *workers):
            host.environment |= s3_environment
        for worker in workers:
            worker.start_process(*build_command("worker", "worker"))
        wait_until(lambda: scheduler_log.read_text().count("Starting worker compute stream") == 2)
        yield SimpleNamespace(
            driver=driver,
            scheduler=scheduler,
            workers=workers,
            address=scheduler_address,
            tls_directory=tls_directory,
            job_command=build_command("job", "client"),
        )


@pytest.fixture(scope="module")
def fit_results(cluster):
    """The output of `on_host.fit_estimators` on the driver."""
    tls_files = list_tls_files(cluster.tls_directory / "client")
    result = cluster.driver.run_command(*ON_HOST, "fit_estimators", f"s3://{BUCKET}/set", cluster.address, *tls_files)
    return json.loads(result.stdout)


@pytest.mark.parametrize(("name", "tolerance"), [("normal", 1e-4), ("lsqr", 2e-3), ("dlda-qr", 1e-4)])
def test_distributed_fit_matches_a_local_fit(fit_results, name, tolerance):
    X, y = on_host.make_dataset()
    expected = on_host.make_estimators()[name].fit(X, y).transform(X[:200])
    assert_same_distances(fit_results[name]["embedding"], expected, tolerance)


@pytest.mark.parametrize("name", on_host.make_estimators())
def test_both_workers_read_the_data(cluster, fit_results, name):
    assert set(fit_results[name]["workers"]) == {f"tls://{worker.address}:8788" for worker in cluster.workers}


def test_job_publishes_a_model_from_a_store_on_s3(cluster, synthetic_dataset):
    images, labels = synthetic_dataset
    driver = cluster.driver
    job_text = (DEPLOY / "job.toml").read_text().replace("data/faces", f"s3://{BUCKET}/job")
    (driver.directory / "job.toml").write_text(job_text)
    write_images(driver.directory / "data/photos", images[::2], labels[::2])
    assert json.loads(driver.run_command(*cluster.job_command, "--json").stdout)["status"] == "published"
    assert not (driver.directory / "data/faces").exists()
    assert bf.load(driver.directory / "data/models").score(images[1::2], labels[1::2]) > 0.9


@pytest.mark.parametrize("server_type", ["Scheduler", "Worker", "Nanny"])
def test_server_accepts_only_a_certificate_from_its_ca(cluster, server_type, tmp_path):
    worker_url = f"tls://{cluster.workers[0].address}"
    address = {"Scheduler": cluster.address, "Worker": f"{worker_url}:8788", "Nanny": f"{worker_url}:8789"}[server_type]
    trusted_directory = cluster.tls_directory / "client"
    untrusted_directory = make_certificates(tmp_path / "untrusted") / "client"
    result = cluster.driver.run_command(*ON_HOST, "query_server_type", address, trusted_directory, untrusted_directory)
    expected = {"same CA": server_type, "no certificate": "refused", "another CA": "refused", "no TLS": "refused"}
    assert json.loads(result.stdout) == expected


def test_job_with_an_untrusted_certificate_fails_without_a_traceback(cluster, tmp_path):
    (tmp_path / "job.toml").write_text((DEPLOY / "job.toml").read_text().replace('"10m"', '"2s"'))
    _, cert_path, key_path = list_tls_files(make_certificates(tmp_path / "untrusted") / "client")
    arguments = ["--scheduler", cluster.address, "--tls", cluster.tls_directory / "client/ca.pem", cert_path, key_path]
    result = cluster.driver.run_command("bigface", "run", tmp_path / "job.toml", *arguments, check=False)
    assert result.returncode == 4
    assert "refused this client" in result.stderr
    assert "Traceback" not in result.stderr


def test_only_the_tls_ports_listen_beyond_loopback(cluster):
    assert cluster.scheduler.list_open_ports() == {8786}
    assert [worker.list_open_ports() for worker in cluster.workers] == [{8788, 8789}] * 2
