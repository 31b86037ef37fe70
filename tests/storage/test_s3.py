"""Retries, credentials and other behavior that is specific to S3 and S3-compatible servers."""

import io
import os
import pickle
import socket
import time
from urllib.parse import quote, unquote

import botocore.session
import numpy as np
import pytest
import zarr
from PIL import Image
from s3_server import KEY, SECRET, make_error_response, run_proxy

import bigface as bf
from bigface.storage import aws
from bigface.storage.addresses import resolve_location

X = np.arange(12, dtype=np.float32).reshape(4, 3)
Y = [1, 1, 2, 2]


@pytest.fixture(autouse=True)
def isolated_aws_config(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("AWS_CONFIG_FILE", raising=False)
    monkeypatch.delenv("AWS_SHARED_CREDENTIALS_FILE", raising=False)
    aws._create_clients.cache_clear()
    yield
    aws._create_clients.cache_clear()


@pytest.fixture
def proxy(s3, monkeypatch):
    with run_proxy(os.environ["AWS_ENDPOINT_URL"]) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        yield server


def encode_png(gray_level):
    file = io.BytesIO()
    Image.new("L", (8, 8), gray_level).save(file, "png")
    return file.getvalue()


def upload_directory(directory, url):
    source = resolve_location(directory)
    resolve_location(url).write_new({key: source.read(key) for key in source.iter_keys()})


def is_commit_request(request):
    return request.command == "PUT" and "manifests/" in request.path


def test_conditional_request_conflict_is_retried(s3, proxy):
    conflicts = [make_error_response(409, "ConditionalRequestConflict")] * 2
    proxy.answer = lambda request: conflicts.pop() if is_commit_request(request) and conflicts else None
    assert len(bf.FaceSet.from_arrays(X, Y, s3).append(X, Y)) == 8
    assert not conflicts


def test_successful_commit_with_an_error_response_is_applied_once(s3, proxy):
    def forward_commit_and_fail(request):
        if is_commit_request(request) and failures:
            request.forward()
            return failures.pop()
        return None

    faces = bf.FaceSet.from_arrays(X, Y, s3)
    failures = [make_error_response(500, "InternalError")]
    proxy.answer = forward_commit_and_fail
    assert len(faces.append(X, Y)) == len(bf.FaceSet.open(s3)) == 8
    assert not failures


@pytest.mark.parametrize(("max_attempts", "failure_count"), [(None, 4), ("7", 6)])
def test_interrupted_download_is_retried_up_to_max_attempts(max_attempts, failure_count, s3, proxy, monkeypatch):
    def truncate_response(request):
        if len(proxy.requests) <= failure_count:
            request.close_connection = True
            return 200, {"Content-Length": 4, "ETag": '"0"'}, b"te"
        return None

    monkeypatch.setattr("bigface.storage.s3._MAX_BACKOFF_SECONDS", 0)
    if max_attempts:
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", max_attempts)
    resolve_location(s3).replace_file("file", b"text")
    proxy.requests.clear()
    proxy.answer = truncate_response
    assert resolve_location(s3).read("file") == b"text"
    failure_count = 100
    with pytest.raises(bf.StoreError, match="file"):
        resolve_location(s3).read("file")


def test_server_that_ignores_if_none_match_is_rejected(s3, proxy):
    proxy.answer = lambda request: "If-None-Match" in request.headers and (200, {"ETag": '"0"'}, b"")
    with pytest.raises(bf.StoreError, match="ignores If-None-Match"):
        bf.FaceSet.from_arrays(X, Y, s3)
    assert not any("manifests/0" in path for _, path in proxy.requests)


def test_slow_upload_may_last_longer_than_the_read_timeout(s3, proxy, monkeypatch):
    monkeypatch.setattr(aws, "READ_TIMEOUT_SECONDS", 1)
    proxy.pause = 0.03
    data = bytes(4 << 20)
    start_time = time.monotonic()
    resolve_location(s3).write_new({str(index): data for index in range(8)})
    assert time.monotonic() - start_time > aws.READ_TIMEOUT_SECONDS
    assert len(proxy.requests) == 8
    assert resolve_location(s3).read("7") == data


def test_ingest_reads_unnormalized_keys_and_reports_archived_objects(s3, proxy):
    # SeaweedFS normalizes such keys, so the proxy simulates this bucket.
    objects = {
        "p/Ann B. Lee/": b"",
        "p/Ann B. Lee//1.png": encode_png(1),
        "p/Ann B. Lee/2.png": encode_png(2),
        "p/Icon\r": b"",
    }
    objects |= {"p/Bo/1.png": encode_png(3), "p/Bo/cold.png": encode_png(4), "p/Bo/Icon\r": b""}

    def serve_bucket(request):
        key = unquote(request.path).removeprefix("/odd/")
        if not request.path.startswith("/odd"):
            return None
        if "list-type" in request.path:
            entry = '<Contents><Key>{}</Key><Size>{}</Size><ETag>"0"</ETag></Contents>'
            entries = "".join(entry.format(quote(name), len(data)) for name, data in objects.items())
            return 200, {}, f"<ListBucketResult><EncodingType>url</EncodingType>{entries}</ListBucketResult>".encode()
        if "cold" in key and request.command == "GET":
            return make_error_response(403, "InvalidObjectState")
        return (200, {"ETag": '"0"'}, objects[key]) if key in objects else make_error_response(404, "NoSuchKey")

    proxy.answer = serve_bucket
    faces = bf.ingest("s3://odd/p", s3, skip_bad=True)
    assert faces.labels.tolist() == ["Ann B. Lee", "Ann B. Lee", "Bo"]
    assert faces.images.compute()[:, 0, 0].tolist() == [1, 2, 3]
    with pytest.raises(bf.InputError, match=r"(?s)cold\.png.*archived"):
        bf.ingest("s3://odd/p", f"{s3}2")


def test_append_of_an_unchanged_source_downloads_no_images(s3, proxy):
    resolve_location(s3).write_new({f"photos/{index % 3}/{index}.png": encode_png(index) for index in range(30)})
    bf.ingest(f"{s3}/photos", f"{s3}/faces")
    proxy.requests.clear()
    assert bf.ingest(f"{s3}/photos", f"{s3}/faces", append=True).version == 1
    assert not [path for _, path in proxy.requests if path.endswith(".png")]


@pytest.mark.parametrize("denied_path", ["g.zarr", "zarr.json", "X/c/"])
def test_error_in_a_zarr_source_names_the_s3_error_code(denied_path, s3, proxy, tmp_path, cli):
    group = zarr.open_group(tmp_path / "g.zarr")
    group["X"], group["y"] = X, np.array(Y)
    upload_directory(tmp_path, s3)
    proxy.answer = lambda request: denied_path in request.path and make_error_response(403, "AccessDenied")
    cli("ingest", f"{s3}/g.zarr", tmp_path / "faces").assert_fails("AccessDenied", "g.zarr")


def test_sharded_zarr_array_is_read_by_range_and_pickled_without_credentials(s3, tmp_path):
    zarr.create_array(tmp_path / "x", data=X, chunks=(1, 3), shards=(2, 3))
    upload_directory(tmp_path / "x", s3)
    pickled = pickle.dumps(zarr.open(resolve_location(s3).to_zarr_store(), mode="r"))
    assert SECRET.encode() not in pickled
    np.testing.assert_array_equal(pickle.loads(pickled)[1:], X[1:])


def test_missing_bucket_raises_no_such_bucket(s3):
    with pytest.raises(bf.StoreError, match="NoSuchBucket"):
        resolve_location("s3://no-such-bucket/faces").read("bigface.json")


@pytest.mark.parametrize("profile", [None, "lab"])
def test_profile_supplies_credentials_and_endpoint(profile, s3, proxy, tmp_path, monkeypatch):
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/credentials").write_text(
        f"[{profile or 'default'}]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
    )
    section = f"profile {profile}" if profile else "default"
    (tmp_path / ".aws/config").write_text(f"[{section}]\nregion = eu-west-1\nendpoint_url = {proxy.url}\n")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION", "AWS_ENDPOINT_URL"):
        monkeypatch.delenv(name)
    if profile:
        monkeypatch.setenv("AWS_PROFILE", profile)
    assert aws.get_clients("faces").botocore_client.meta.endpoint_url == proxy.url
    resolve_location(s3).replace_file("file", b"text")
    assert resolve_location(s3).read("file") == b"text"
    assert [command for command, _ in proxy.requests] == ["PUT", "GET"]


def test_service_specific_endpoint_variable_is_used(s3, proxy, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", proxy.url)
    assert aws.get_clients("faces").botocore_client.meta.endpoint_url == proxy.url
    resolve_location(s3).replace_file("file", b"text")
    assert resolve_location(s3).read("file") == b"text"
    assert len(proxy.requests) == 2


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"AWS_SKIP_SIGNATURE": "false"},
        {"AWS_SKIP_SIGNATURE": "0"},
        {"AWS_ACCESS_KEY_ID": KEY},
        {"AWS_PROFILE": "x"},
    ],
    ids=str,
)
def test_missing_credentials_raise_before_a_client_is_created(variables, monkeypatch):
    def fail_on_call(*_arguments, **_options):
        pytest.fail("Missing credentials must raise before any client is created or any connection is opened.")

    for owner, name in [
        (socket, "getaddrinfo"),
        (socket.socket, "connect"),
        (aws, "S3Store"),
        (botocore.session.Session, "create_client"),
    ]:
        monkeypatch.setattr(owner, name, fail_on_call)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(bf.StoreError, match="credentials"):
        resolve_location("s3://faces/x").list_children()
