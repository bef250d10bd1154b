"""A user's data files in S3."""

from __future__ import annotations

from collections.abc import Callable

from elastic_agent.protocol.errors import KeyExists, MissingKey, StorageError, UsageError
from elastic_agent.storage.files import File, changed
from elastic_agent.storage.s3 import S3Storage


class S3Files(S3Storage):
    def __init__(self, place: str) -> None:
        super().__init__(place.rstrip("/"), timeout=30)

    def find(self, wanted: Callable[[str], bool]) -> list[File]:
        key, folder = self._prefix.rstrip("/"), self._prefix.lstrip("/")
        try:
            if below := self._list(folder):
                return [file for file in below if wanted(file.name) and not file.url.endswith("/")]
            # A key comes before all others that begin with it.
            return [
                file._replace(name=key.rpartition("/")[2]) for file in self._list(key, just_one=True) if not file.name
            ]
        except StorageError as error:
            if str(error).endswith(("(NoSuchBucket)", "(AccessDenied)")):
                raise UsageError(f"The job {error}. Check the URL, and that the workers may read there.") from error
            raise

    def read(self, file: File, start: int, stop: int) -> bytes:
        if start >= min(stop, file.size):
            return b""
        key = file.url.removeprefix(f"s3://{self._bucket}/")
        try:
            with self._errors("read from", ""):
                span, tag = f"bytes={start}-{stop - 1}", f'"{file.checksum}"'
                return self._client.get_object(Bucket=self._bucket, Key=key, Range=span, IfMatch=tag)["Body"].read()
        except (MissingKey, KeyExists) as error:  # Any failed precondition raises KeyExists.
            raise changed(file) from error

    def _list(self, prefix: str, just_one: bool = False) -> list[File]:
        pages = self._pages("", Prefix=prefix, PaginationConfig={"MaxItems": 1} if just_one else {})
        return [
            File(
                name=entry["Key"].removeprefix(prefix),
                url=f"s3://{self._bucket}/{entry['Key']}",
                size=entry["Size"],
                checksum=entry["ETag"].strip('"'),
                modified=int(entry["LastModified"].timestamp()) * 10**9,
            )
            for page in pages
            for entry in page.get("Contents", ())
        ]
