"""Erasure in versioned buckets, and the documented IAM policy, on real servers."""

import json
import os
import re
import uuid
from pathlib import Path

import pytest
from deployment import require_programs
from helpers import make_blobs, write_images
from s3_server import KEY, SECRET, make_error_response, run_minio, run_proxy

import bigface as bf
from bigface.storage.addresses import resolve_location
from bigface.storage.aws import get_clients

POLICY = re.search(r"```json\n(.*?)```", (Path(__file__).parents[2] / "docs/storage.md").read_text(), re.DOTALL)[1]


def create_bucket(is_versioned=True):
    bucket = uuid.uuid4().hex
    client = get_clients(bucket).botocore_client
    client.create_bucket(Bucket=bucket)
    if is_versioned:
        client.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    return bucket


def list_noncurrent_keys(bucket):
    pages = get_clients(bucket).botocore_client.get_paginator("list_object_versions").paginate(Bucket=bucket)
    return [item["Key"] for page in pages for item in page.get("Versions", ()) if not item["IsLatest"]]


@pytest.fixture(scope="module")
def minio_server(tmp_path_factory):
    require_programs("minio", "mc")
    with run_minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def run_mc(minio_server, monkeypatch):
    endpoint, run_client = minio_server
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    return run_client


@pytest.fixture(scope="module")
def seaweed_bucket(s3_environment):
    """One bucket for all tests, since SeaweedFS allocates volumes for each bucket."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in s3_environment.items():
            patch.setenv(name, value)
        return create_bucket()


@pytest.mark.parametrize("server", ["seaweedfs", "minio"])
def test_erase_deletes_old_versions_of_only_its_face_set(server, request):
    request.getfixturevalue("s3" if server == "seaweedfs" else "run_mc")
    bucket = request.getfixturevalue("seaweed_bucket") if server == "seaweedfs" else create_bucket()
    for content in (b"old", b"new"):
        resolve_location(f"s3://{bucket}/faces-2").replace_file("file", content)
    X, y = make_blobs(40, 8, 4)
    faces = bf.FaceSet.from_arrays(X[:20], y[:20], f"s3://{bucket}/faces").append(X[20:], y[20:])
    faces.remove([1]).compact()
    faces.erase(0)
    assert [key for key in list_noncurrent_keys(bucket) if key.startswith("faces")] == ["faces-2/file"]
    reopened = bf.FaceSet.open(faces.path)
    assert reopened.images.compute().tolist() == X[y > 1].tolist()


@pytest.mark.parametrize(
    ("method", "query", "response"),
    [
        ("GET", "versions", make_error_response(403, "AccessDenied")),
        ("DELETE", "versionId", make_error_response(403, "AccessDenied")),
        ("DELETE", "versionId", (204, {}, b"")),
    ],
    ids=["listing denied", "deletion denied", "deletion ignored"],
)
def test_erase_fails_while_old_versions_remain(method, query, response, run_mc, monkeypatch):
    bucket = create_bucket()
    faces = bf.FaceSet.from_arrays(*make_blobs(40, 8, 4), f"s3://{bucket}/faces")
    with run_proxy(os.environ["AWS_ENDPOINT_URL"]) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        proxy.answer = lambda request: request.command == method and query in request.path and response
        with pytest.raises(bf.StoreError, match=r"erasure is incomplete.*s3:DeleteObjectVersion"):
            faces.erase(0)
        proxy.answer = lambda request: None
        bf.FaceSet.open(faces.path).erase(0)
        assert not list_noncurrent_keys(bucket)


@pytest.mark.parametrize(
    "response",
    [make_error_response(403, "AccessDenied"), make_error_response(501, "NotImplemented")],
    ids=["403", "501"],
)
def test_erase_in_an_unversioned_bucket_needs_no_version_listing(response, run_mc, monkeypatch):
    faces = bf.FaceSet.from_arrays(*make_blobs(40, 8, 4), f"s3://{create_bucket(is_versioned=False)}/faces")
    with run_proxy(os.environ["AWS_ENDPOINT_URL"]) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        proxy.answer = lambda request: "versions" in request.path and response
        assert len(faces.erase(0).people) == 3


def test_the_documented_policy_allows_a_job_and_its_erasures(run_mc, synthetic_dataset, tmp_path, monkeypatch):
    bucket = create_bucket()
    all_images, all_labels = synthetic_dataset
    images = all_images[:50:2]
    labels = all_labels[:50:2]
    write_images(tmp_path / "photos", images, labels)
    source = resolve_location(tmp_path / "photos")
    resolve_location(f"s3://{bucket}/photos").write_new({key: source.read(key) for key in source.iter_keys()})
    (tmp_path / "policy.json").write_text(POLICY.replace("BUCKET", bucket))
    run_mc("admin", "policy", "create", "local", "documented", tmp_path / "policy.json")
    run_mc("admin", "user", "add", "local", "job-user", SECRET)
    run_mc("admin", "policy", "attach", "local", "documented", "--user", "job-user")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "job-user")
    with pytest.raises(bf.StoreError, match="AccessDenied"):
        resolve_location(f"s3://{bucket}/photos").replace_file("file", b"")

    paths = {"source": "photos", "store": "faces.zarr", "models": "models"}
    job = tmp_path / "job.toml"
    job.write_text("\n".join(f"{key} = {json.dumps(f's3://{bucket}/{path}')}" for key, path in paths.items()))
    assert bf.run_job(job)["status"] == "published"
    assert bf.erase(job, labels[0])["status"] == "erased"
    # Later commits overwrite the registry's own files, which hold no rows.
    assert not [key for key in list_noncurrent_keys(bucket) if not re.match("models/(manifests|bigface)", key)]

    # The next run completes an erasure that was made on the face set alone.
    bf.FaceSet.open(f"s3://{bucket}/faces.zarr").erase(labels[-1])
    bf.run_job(job)
    assert not [key for key in list_noncurrent_keys(bucket) if "segments" in key]
    assert set(bf.load(f"s3://{bucket}/models").classes_) == set(labels) - {labels[0], labels[-1]}


@pytest.mark.parametrize("server", ["seaweedfs", "minio"])
def test_purge_follows_pagination_and_restores_no_deleted_file(server, request):
    request.getfixturevalue("s3" if server == "seaweedfs" else "run_mc")
    bucket = request.getfixturevalue("seaweed_bucket") if server == "seaweedfs" else create_bucket()
    location = resolve_location(f"s3://{bucket}/paged")
    for content in (b"1", b"2", b"3"):
        location.write_new({f"{directory}/{index}": content for directory in ("kept", "deleted") for index in range(3)})
    location.delete_recursive("deleted")
    client = get_clients(bucket).botocore_client
    client.meta.events.register("provide-client-params.s3.ListObjectVersions", limit_page_size)
    try:
        location.purge_old_versions()
    finally:
        client.meta.events.unregister("provide-client-params.s3.ListObjectVersions", limit_page_size)
    page = client.list_object_versions(Bucket=bucket, Prefix="paged/")
    assert [item["Key"] for item in page["Versions"]] == [f"paged/kept/{index}" for index in range(3)]
    assert not page.get("DeleteMarkers")
    assert {key: bytes(location.read(key)) for key in location.iter_keys()} == {
        f"kept/{index}": b"3" for index in range(3)
    }


def limit_page_size(params, **_):
    params["MaxKeys"] = 4
