"""Storage in S3. The endpoint and credentials come from boto3's own settings."""

from __future__ import annotations

import contextlib
import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import boto3
import botocore.loaders
import botocore.session
from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import (
    BotoCoreError,
    ClientError,
    IncompleteReadError,
    ReadTimeoutError,
    ResponseStreamingError,
)
from urllib3.exceptions import SSLError  # botocore lets it through from a body.

from elastic_agent import retries
from elastic_agent.protocol.errors import KeyExists, MissingKey, StorageError
from elastic_agent.storage.base import Unfinished, check_key, lacks_conditional_writes

if TYPE_CHECKING:
    from botocore.response import StreamingBody
    from mypy_boto3_s3 import S3Client

# The CRT client ignores a custom endpoint and would contact AWS itself.
_TRANSFER = TransferConfig(preferred_transfer_client="classic")
# This matches an error's text, since boto3's transfers keep nothing else. The answer to a HEAD has only a status.
_CREDENTIAL_TROUBLE = re.compile(r"Token|[Cc]redential|InvalidAccessKeyId|\(40[03]\)")
# Signing a body takes one more SHA-256 of it at each end.
_UNSIGNED_BODIES = Config(s3={"payload_signing_enabled": False})
_CONFLICT_ATTEMPTS = 4
_MOST_PARTS = 10_000
_BODY_ATTEMPTS = 3


class _Conflict(StorageError):
    """Two conditional writes to one key met, and neither need have won."""


class _Stream(io.RawIOBase):
    def __init__(self, chunks: Iterable[bytes | memoryview]) -> None:
        self._chunks, self._rest = filter(len, chunks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(rest))
        buffer[:size], self._rest = rest[:size], rest[size:]
        return size


class S3Storage:
    def __init__(self, url: str, timeout: float) -> None:
        self.url = url
        self._bucket, _, prefix = url.removeprefix("s3://").partition("/")
        self._prefix = prefix + "/"
        self._config = Config(
            connect_timeout=min(timeout, 5),
            read_timeout=timeout,
            retries={"mode": "standard", "total_max_attempts": 3},
            # Shards have checksums of their own, and some S3-compatible stores refuse boto3's.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        # The loader is kept, or each reconnection would parse another 12 MB of service models.
        self._models = botocore.loaders.create_loader()
        self._client, self._reconnect = self._connect(), False

    def put(self, key: str, data: bytes, *, replace: bool = True) -> None:
        if replace:
            with self._errors("write to", key):
                self._client.put_object(Bucket=self._bucket, Key=self._prefix + key, Body=data)
        else:
            retries.retry(lambda: self._create(key, data), _Conflict, attempts=_CONFLICT_ATTEMPTS)

    def put_chunks(self, key: str, chunks: Iterable[bytes | memoryview], most: int) -> None:
        # boto3 cannot choose the part size for a stream. It holds about ten parts, and aborts the upload on an error.
        part = max(_TRANSFER.multipart_chunksize, -(-most // _MOST_PARTS))
        config = TransferConfig(multipart_chunksize=part, preferred_transfer_client="classic")
        with self._errors("write to", key):
            stream = io.BufferedReader(_Stream(chunks))
            client = self._session.client("s3", config=self._config.merge(_UNSIGNED_BODIES))
            with contextlib.closing(client):
                client.upload_fileobj(stream, self._bucket, self._prefix + key, Config=config)

    def get(self, key: str) -> bytes:
        with self._errors("read from", key):
            return self._client.get_object(Bucket=self._bucket, Key=self._prefix + key)["Body"].read()

    def get_range(self, key: str, offset: int, length: int) -> bytes:
        with self._errors("read from", key):
            # boto3 does not try again once a body has begun, and one broken connection would start a restore over.
            for _ in range(_BODY_ATTEMPTS - 1):
                body = self._open_range(key, offset, length)
                with contextlib.suppress(IncompleteReadError, ReadTimeoutError, ResponseStreamingError, SSLError):
                    return body.read()
            return self._open_range(key, offset, length).read()

    def upload(self, key: str, file: Path) -> None:
        with self._errors("write to", key):
            self._client.upload_file(str(file), self._bucket, self._prefix + key, Config=_TRANSFER)

    def download(self, key: str, file: Path) -> None:
        with self._errors("read from", key):
            self._client.download_file(self._bucket, self._prefix + key, str(file), Config=_TRANSFER)

    def keys(self, folder: str) -> list[str]:
        pages = self._pages(folder, Prefix=f"{self._prefix}{folder}/")
        return sorted(entry["Key"].removeprefix(self._prefix) for page in pages for entry in page.get("Contents", ()))

    def folders(self) -> list[str]:
        """The names of the folders directly below the URL."""
        prefix = self._prefix.lstrip("/")  # A whole bucket has an empty prefix.
        pages = self._pages("", Prefix=prefix, Delimiter="/")
        return [each["Prefix"][len(prefix) : -1] for page in pages for each in page.get("CommonPrefixes", ())]

    def delete(self, keys: Iterable[str]) -> None:
        # Keys are deleted one at a time, since the batch request carries a checksum that some stores refuse.
        for key in keys:
            with self._errors("delete from", key):
                self._client.delete_object(Bucket=self._bucket, Key=self._prefix + key)

    def unfinished(self) -> list[Unfinished]:
        with self._errors("list the unfinished uploads in", ""):
            # This lists the whole bucket, since MinIO takes a prefix for a whole key.
            pages = self._client.get_paginator("list_multipart_uploads").paginate(Bucket=self._bucket)
            return [
                Unfinished(entry["Key"].removeprefix(self._prefix), entry["UploadId"])
                for page in pages
                for entry in page.get("Uploads", ())
                if entry["Key"].startswith(self._prefix)
            ]

    def abort(self, write: Unfinished) -> None:
        with contextlib.suppress(MissingKey), self._errors("abort an upload to", write.key):
            self._client.abort_multipart_upload(
                Bucket=self._bucket, Key=self._prefix + write.key, UploadId=write.upload
            )

    def _connect(self) -> S3Client:
        try:
            session = botocore.session.Session()
            session.register_component("data_loader", self._models)
            self._session = boto3.Session(botocore_session=session)
            return self._session.client("s3", config=self._config)
        except (BotoCoreError, ValueError) as error:
            raise StorageError(f"cannot connect to {self.url} ({error})") from error

    def _pages(self, folder: str, **query: Any) -> Iterator[Any]:
        with self._errors("list", folder):
            yield from self._client.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, **query)

    def _open_range(self, key: str, offset: int, length: int) -> StreamingBody | io.BytesIO:
        span = f"bytes={offset}-{offset + length - 1}"
        try:
            return self._client.get_object(Bucket=self._bucket, Key=self._prefix + key, Range=span)["Body"]
        except ClientError as error:
            if error.response.get("Error", {}).get("Code") == "InvalidRange":
                return io.BytesIO()
            raise

    def _create(self, key: str, data: bytes) -> None:
        try:
            with self._errors("write to", key, conditional=True):
                self._client.put_object(Bucket=self._bucket, Key=self._prefix + key, Body=data, IfNoneMatch="*")
        except KeyExists:
            # A retry of a write whose answer was lost collides with itself.
            if self.get(key) != data:
                raise

    @contextlib.contextmanager
    def _errors(self, verb: str, key: str, conditional: bool = False) -> Iterator[None]:
        check_key(key)
        if self._reconnect:
            self._client, self._reconnect = self._connect(), False
        try:
            yield
        # botocore raises RuntimeError when the credentials that it has just refreshed have expired too.
        except (ClientError, BotoCoreError, Boto3Error, RuntimeError, SSLError) as error:
            # A client reads a credentials file only once, and never looks again if it found no credentials.
            self._reconnect |= bool(_CREDENTIAL_TROUBLE.search(str(error)))
            code = error.response.get("Error", {}).get("Code") if isinstance(error, ClientError) else None
            if code in ("NoSuchKey", "NoSuchUpload", "404"):
                raise MissingKey(f"{self.url}/{key} is missing") from error
            if code == "PreconditionFailed":
                raise KeyExists(f"{self.url}/{key} already exists") from error
            if code == "NotImplemented" and conditional:
                raise lacks_conditional_writes(self.url, "it answers NotImplemented") from error
            kind = _Conflict if code == "ConditionalRequestConflict" else StorageError
            raise kind(f"cannot {verb} {self.url} ({code or error})") from error
