"""S3 clients, configured from each process's own environment variables and ``~/.aws``."""

import os
import threading
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import lru_cache, partial
from typing import Any

import botocore.session
from botocore.config import Config
from botocore.exceptions import ClientError
from botocore.handlers import add_expect_header
from obstore.store import S3Store

from bigface.errors import StoreError

READ_TIMEOUT_SECONDS = 30
"""The longest time for which a transfer may make no progress. Its total duration is not limited by this."""

_clients_lock = threading.Lock()


@dataclass
class S3Clients:
    """The two clients of one bucket."""

    botocore_client: Any
    """Accepts any key, distinguishes S3's error codes, and retries."""
    obstore_client: S3Store
    """Transfers data without holding the GIL. A request that fails is repeated with ``botocore_client``."""
    is_conditional_write_verified: bool = False
    """Whether the server has been seen to honor ``If-None-Match``."""


def get_clients(bucket: str) -> S3Clients:
    """Return the clients for ``bucket``, cached for the current values of the ``AWS_*`` environment variables."""
    variables = tuple((name, os.environ[name]) for name in os.environ if name.startswith("AWS_"))
    with _clients_lock:
        return _create_clients(bucket, variables)


def get_error_code(error: ClientError) -> str:
    """Return S3's code for ``error``, such as ``"NoSuchKey"``, or an empty string."""
    return error.response.get("Error", {}).get("Code", "")


@lru_cache(maxsize=16)
def _create_clients(bucket: str, variables: tuple[tuple[str, str], ...]) -> S3Clients:
    environment = dict(variables)
    session = botocore.session.get_session()
    is_anonymous = environment.get("AWS_SKIP_SIGNATURE", "").lower() in ("true", "1", "yes", "y", "on")
    credentials = None if is_anonymous else _resolve_credentials(session, environment, bucket)
    # Listings are parsed several times as fast if their timestamps remain strings.
    session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=str)
    config = Config(
        signature_version=botocore.UNSIGNED if is_anonymous else "s3v4",
        connect_timeout=READ_TIMEOUT_SECONDS,
        read_timeout=4 * READ_TIMEOUT_SECONDS,  # The end of an upload may still be in the kernel's buffers.
        retries={"mode": "standard", "total_max_attempts": int(environment.get("AWS_MAX_ATTEMPTS") or 5)},
        max_pool_connections=64,
        defaults_mode="legacy",  # "auto" would query the instance metadata service.
        request_checksum_calculation="when_required",  # Many S3-compatible servers reject the newer checksums.
    )
    botocore_client = session.create_client(
        "s3", environment.get("AWS_REGION"), endpoint_url=environment.get("AWS_ENDPOINT"), config=config
    )
    # The Expect header costs each upload a round trip.
    botocore_client.meta.events.unregister("before-call.s3", add_expect_header)
    read_timeout = timedelta(seconds=READ_TIMEOUT_SECONDS)
    obstore_client = S3Store(
        bucket,
        endpoint=botocore_client.meta.endpoint_url,
        region=botocore_client.meta.region_name.replace("aws-global", "us-east-1"),
        skip_signature=is_anonymous,
        credential_provider=credentials and partial(_to_obstore_credentials, credentials),
        client_options={"allow_http": True, "read_timeout": read_timeout, "timeout": timedelta(days=1)},
        retry_config={"max_retries": 0},
    )
    return S3Clients(botocore_client, obstore_client)


def _resolve_credentials(session: Any, environment: dict[str, str], bucket: str) -> Any:
    """Return the credentials of a botocore ``session``. Instance metadata is used only if its endpoint is set."""
    if metadata_endpoint := environment.get("AWS_METADATA_ENDPOINT"):
        session.set_config_variable("ec2_metadata_service_endpoint", metadata_endpoint)
    if not session.get_config_variable("ec2_metadata_service_endpoint"):
        # Outside EC2, any host that has the metadata service's default address would be asked for credentials.
        session.get_component("credential_provider").remove("iam-role")
    if credentials := session.get_credentials():
        return credentials
    raise StoreError(
        f"There are no credentials for s3://{bucket}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, "
        "or AWS_SKIP_SIGNATURE=true for a public bucket. docs/storage.md covers roles."
    )


def _to_obstore_credentials(credentials: Any) -> Any:
    """Return the current values of botocore's ``credentials`` in the format of an obstore credential provider."""
    access_key, secret_key, token = credentials.get_frozen_credentials()[:3]
    # botocore refreshes temporary credentials at least ten minutes before they expire.
    expires_at = datetime.now(UTC) + timedelta(minutes=9)
    return {"access_key_id": access_key, "secret_access_key": secret_key, "token": token, "expires_at": expires_at}
