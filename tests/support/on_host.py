"""The parts of test_hosts.py that run inside its namespaces: python -m on_host FUNCTION ARGUMENT..."""

import asyncio
import json
import signal
import ssl
import sys
from pathlib import Path


def serve_s3(address):
    """Run an S3 server on ``address`` until killed, and write the variables that reach it to environment.json."""
    from s3_server import run_seaweedfs

    with run_seaweedfs(Path.cwd(), address) as environment:
        Path("environment.json").write_text(json.dumps(environment))
        signal.pause()


def make_dataset():
    from helpers import make_blobs

    return make_blobs(3000, 100, 7)


def make_estimators():
    import bigface as bf

    return {"normal": bf.SRDA(solver="normal"), "lsqr": bf.SRDA(solver="lsqr"), "dlda-qr": bf.DLDAQR()}


def fit_estimators(store_url, scheduler_address, ca_path, cert_path, key_path):
    """Print, for each estimator, its embedding of 200 samples and the workers that ran its read tasks."""
    from distributed import get_task_stream

    import bigface as bf
    from bigface.dataset import batches
    from bigface.jobs.cluster_connection import connect_cluster
    from bigface.jobs.sections import ClusterSection
    from bigface.storage import segments

    # Many chunks and segments, as in a large face set.
    segments.READ_BYTES = 20_000
    batches.SEGMENT_BYTES = 60_000
    X, y = make_dataset()
    faces = bf.FaceSet.from_arrays(X, y, store_url)
    cluster = ClusterSection(
        scheduler=scheduler_address, workers=2, tls_ca=ca_path, tls_cert=cert_path, tls_key=key_path
    )
    results = {}
    with connect_cluster(cluster):
        for name, estimator in make_estimators().items():
            with get_task_stream() as stream:
                estimator.fit(faces)
            workers = [task["worker"] for task in stream.data if "bigface-read" in str(task["key"])]
            results[name] = {"embedding": estimator.transform(X[:200]).tolist(), "workers": workers}
    print(json.dumps(results))


def query_server_type(address, trusted_directory, untrusted_directory):
    """Print a Dask server's type, or "refused", for four kinds of client.

    Every client trusts the server's CA, so any refusal comes from the server.
    """
    from distributed.core import rpc

    async def request_type(address, certificate_directory=None):
        context = ssl.create_default_context(cafile=f"{trusted_directory}/ca.pem")
        context.check_hostname = False
        if certificate_directory:
            context.load_cert_chain(f"{certificate_directory}/cert.pem", f"{certificate_directory}/key.pem")
        try:
            async with rpc(address, connection_args={"ssl_context": context}, timeout=2) as server:
                return (await asyncio.wait_for(server.identity(), 3))["type"]
        except OSError:
            return "refused"

    clients = {
        "same CA": (address, trusted_directory),
        "no certificate": (address,),
        "another CA": (address, untrusted_directory),
        "no TLS": (address.replace("tls://", "tcp://"),),
    }
    print(json.dumps({name: asyncio.run(request_type(*arguments)) for name, arguments in clients.items()}))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
