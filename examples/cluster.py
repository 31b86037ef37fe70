"""Fit several methods on a Dask cluster, with synthetic faces. The workers read the store themselves."""

import tempfile

from distributed import Client

import bigface as bf

# Dask's HTTP pages listen on every interface unless they are given an address.
LOOPBACK_OPTIONS = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}

# Worker processes import this file, so the work must be behind this guard.
if __name__ == "__main__":
    images, labels = bf.synthetic_faces(people=50, each=200)
    # To connect to an existing cluster, use Client(address).
    with tempfile.TemporaryDirectory() as store_path, Client(n_workers=2, threads_per_worker=1, **LOOPBACK_OPTIONS):
        faces = bf.FaceSet.from_arrays(images, labels, store_path)
        for method in (bf.SRDA(), bf.SRDA(solver="lsqr"), bf.DLDAQR()):
            method.fit(faces)
            print(f"{method} used the {method.solver_} solver, and read the store {method.n_passes_} time(s).")
