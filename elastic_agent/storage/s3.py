"""Storage in S3. The endpoint and credentials come from boto3's own settings."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import boto3
from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from elastic_agent.protocol.errors import KeyExists, MissingKey, StorageError

# The CRT client ignores a custom endpoint and would contact AWS itself.
_TRANSFER = TransferConfig(preferred_transfer_client="classic")


class S3Storage:
    def __init__(self, url: str, timeout: float) -> None:
        self.url = url
        self._bucket, _, prefix = url.removeprefix("s3://").partition("/")
        self._prefix = prefix + "/"
        config = Config(
            connect_timeout=min(timeout, 5),
            read_timeout=timeout,
            retries={"mode": "standard", "total_max_attempts": 3},
            # Shards have checksums of their own, and some S3-compatible stores refuse boto3's.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        try:
            self._client = boto3.Session().client("s3", config=config)
        except (BotoCoreError, ValueError) as error:
            raise StorageError(f"cannot connect to {url} ({error})") from error

    def put(self, key: str, data: bytes, *, replace: bool = True) -> None:
        try:
            with self._errors("write to", key):
                if replace:
                    self._client.put_object(Bucket=self._bucket, Key=self._prefix + key, Body=data)
                else:
                    self._client.put_object(Bucket=self._bucket, Key=self._prefix + key, Body=data, IfNoneMatch="*")
        except KeyExists:
            # A retry of a write whose answer was lost collides with itself.
            if self.get(key) != data:
                raise

    def get(self, key: str) -> bytes:
        with self._errors("read from", key):
            return self._client.get_object(Bucket=self._bucket, Key=self._prefix + key)["Body"].read()

    def upload(self, key: str, file: Path) -> None:
        with self._errors("write to", key):
            self._client.upload_file(str(file), self._bucket, self._prefix + key, Config=_TRANSFER)

    def download(self, key: str, file: Path) -> None:
        with self._errors("read from", key):
            self._client.download_file(self._bucket, self._prefix + key, str(file), Config=_TRANSFER)

    def keys(self, folder: str) -> list[str]:
        with self._errors("list", folder):
            pages = self._client.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=f"{self._prefix}{folder}/"
            )
            return sorted(
                entry["Key"].removeprefix(self._prefix) for page in pages for entry in page.get("Contents", ())
            )

    def delete(self, keys: Iterable[str]) -> None:
        # One at a time: the batch request carries a checksum that some stores refuse.
        for key in keys:
            with self._errors("delete from", key):
                self._client.delete_object(Bucket=self._bucket, Key=self._prefix + key)

    @contextlib.contextmanager
    def _errors(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except ClientError as error:
            code = error.response.get("Error", {}).get("Code")
            if code in ("NoSuchKey", "404"):
                raise MissingKey(f"{self.url}/{key} is missing") from error
            if code == "PreconditionFailed":
                raise KeyExists(f"{self.url}/{key} already exists") from error
            raise StorageError(f"cannot {verb} {self.url} ({code})") from error
        except (BotoCoreError, Boto3Error) as error:
            raise StorageError(f"cannot {verb} {self.url} ({error})") from error
