"""Buckets on S3, Google Cloud Storage or Azure, through obstore: their URLs, requests and local copies."""

import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from tablevault.errors import ArgumentError, NotFoundError
from tablevault.store.names import url_scheme
from tablevault.store.places import place
from tablevault.store.places.place import AbsentKeyError, Listed, Place, RemoteError, Span, TransientError
from tablevault.store.watching import any_glob
from tablevault.values.file_names import escaped
from tablevault.values.records import Record

_ONE_REQUEST, _PART, _MOST_PARTS, _PAGE = 20 << 20, 8 << 20, 10_000, 1_000
_BUCKET = re.compile(r"[A-Za-z0-9$][A-Za-z0-9._-]*")
_STATUS = re.compile(r"status code: (\d{3})")
_NO_BUCKET = re.compile(r"<Code>(NoSuchBucket|ContainerNotFound|InvalidBucketName)</Code>")
_ELSEWHERE = re.compile(r"<Code>(AuthorizationHeaderMalformed|PermanentRedirect)<|redirect without LOCATION")
_EXPIRED = re.compile(r"ExpiredToken|TokenRefreshRequired|invalid_grant|token (is|has) expired|Signed expiry")
_ENDPOINT = re.compile(r"https?://(?:[\w.-]+|\[[0-9a-f:]+\])(?::(\d{1,5}))?(?:/[\w./-]*)?", re.A | re.I)
_HEADER = re.compile(r"[ -~]*")
_RIGHTS = {"read": "read and list", "delete": "delete from"}


class _Cloud(Record, frozen=True):
    store: str
    endpoint_option: str
    endpoints: tuple[str, ...]
    credentials: str


_AWS_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_AZURE_CREDENTIALS = "AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY"
_CLOUDS = {
    "s3": _Cloud("S3Store", "endpoint", _AWS_ENDPOINTS, "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"),
    "gs": _Cloud("GCSStore", "base_url", ("GOOGLE_BASE_URL",), "GOOGLE_APPLICATION_CREDENTIALS"),
    "az": _Cloud("AzureStore", "endpoint", ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"), _AZURE_CREDENTIALS),
}


class Url(Record, frozen=True):
    """A key, or a folder of keys, in a bucket. It is taken as written: `%20` is three characters."""

    scheme: str
    bucket: str
    key: str

    @staticmethod
    def parse(url: str | os.PathLike[str]) -> "Url":
        """Its errors show only the scheme, since a URL that is refused may hold a credential."""
        scheme = url_scheme(url)
        if scheme is None or scheme.lower() not in _CLOUDS:
            given = f"{scheme}://..." if scheme else "a path"
            raise ArgumentError(f"a URL here starts with s3://, gs:// or az://, and this is {given}")
        rest = (url if isinstance(url, str) else Path(url).as_posix())[len(scheme) + 1 :]
        bucket, _, key = rest.lstrip("/").removesuffix("/").partition("/")
        if "?" in rest or ("@" in rest and ("@" in bucket or ":" in bucket)):
            raise ArgumentError(
                f'the URL {scheme}://... has a login or a "?", which may hold a credential. Write it as '
                f"{scheme}://BUCKET/PATH, and put credentials in the cloud's usual environment variables."
            )
        if not _BUCKET.fullmatch(bucket) or (key and not (place.is_safe_key(key) and key.isprintable())):
            form = f'{scheme}://BUCKET/PATH, with no empty, "." or ".." part'
            raise ArgumentError(f"the URL {scheme}://... is not {form}")
        return Url(scheme.lower(), bucket, key)

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def parent(self) -> "Url":
        return self.but(key=self.key.rpartition("/")[0])

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.key}".removesuffix("/")


class BucketPlace(Place):
    """obstore's messages quote signed URLs and the server's reply, so none of their text is passed on."""

    def __init__(self, url: Url) -> None:
        super().__init__(str(url))
        try:
            self._obstore = import_module("obstore")
        except ImportError:
            way_out = 'run pip install ".[remote]" in a clone of TableVault'
            raise ArgumentError(f'{url.scheme}:// needs the extra "remote": {way_out}') from None
        self._url, self._cloud = url, _CLOUDS[url.scheme]
        self._prefix = f"{url.key}/" if url.key else ""
        self._endpoint = _endpoint(self._cloud)
        self._at = f" at {urlsplit(self._endpoint).netloc}" if self._endpoint else ""
        self._stores: dict[str, Any] = {}

    def discard_unfinished(self) -> None:
        """Nothing: the parts of a killed upload cannot be listed here. A lifecycle rule ends them."""

    def _read(self, key: str, span: Span | None) -> Iterator[bytes]:
        with self._request("read") as store:
            reply = self._obstore.get(store, self._prefix + key, options={"range": span} if span else {})
            for block in reply.stream(place.BLOCK):
                yield bytes(block)

    def _size(self, key: str) -> int:
        try:
            with self._request("read") as store:
                return int(self._obstore.head(store, self._prefix + key)["size"])
        except RemoteError as error:
            if not isinstance(error, TransientError):
                next(self._read(key, (0, 1)), None)  # the reply to HEAD has no body that says why
            raise

    def _write(self, key: str, blocks: Iterable[bytes], size: int) -> None:
        if size <= _ONE_REQUEST:
            self._put(key, b"".join(blocks), "overwrite")
            return
        part = max(_PART, -(-size // _MOST_PARTS))
        with self._request("parts") as store:
            self._obstore.put(store, self._prefix + key, blocks, chunk_size=part, max_concurrency=2)
            self._count(requests=-(-size // part) + 1)

    def _create(self, key: str, data: bytes) -> bool:
        with suppress(FileExistsError):
            self._put(key, data, "create")
            return True
        return False

    def _put(self, key: str, data: bytes, mode: str) -> None:
        with self._request(mode) as store:
            self._obstore.put(store, self._prefix + key, data, mode=mode, use_multipart=False)

    def _list(self, folder: str, after: str) -> Iterator[Listed]:
        prefix, offset = (self._prefix + folder).removesuffix("/"), self._prefix + after if after else None
        with self._request("read") as store:
            for number, page in enumerate(self._obstore.list(store, prefix, offset=offset, chunk_size=_PAGE)):
                self._count(requests=1 if number else 0)
                for each in page:
                    if each["path"].startswith(self._prefix):
                        yield Listed(each["path"].removeprefix(self._prefix), each["size"])

    def _delete(self, key: str) -> None:
        with self._request("delete") as store:
            self._obstore.delete(store, self._prefix + key)

    @contextmanager
    def _request(self, use: str) -> Iterator[Any]:
        kind = use if use in ("read", "parts") else "write"
        with self._lock:
            store = self._stores[kind] = self._stores.get(kind) or self._connect(kind)
        self._count(requests=1)
        try:
            yield store
        except (self._obstore.exceptions.BaseError, FileNotFoundError) as error:
            raise self._explained(error, use) from None
        self._has_answered = True

    def _connect(self, use: str) -> Any:
        # A reply may be long but never silent. An upload is silent until it ends, so it has a total limit.
        limits = {"timeout": "7d", "read_timeout": "15s"} if use == "read" else {"timeout": "10m"}
        is_plain = (self._endpoint or "").lower().startswith("http://")
        try:
            return getattr(self._obstore.store, self._cloud.store)(
                self._url.bucket,
                config={self._cloud.endpoint_option: self._endpoint} if self._endpoint else {},
                client_options={"allow_http": is_plain, "connect_timeout": "5s", **limits},
                # We retry whole requests ourselves, to count them. Only obstore can retry one part.
                retry_config={"max_retries": 4 if use == "parts" else 0, "retry_timeout": timedelta(hours=1)},
            )
        except (self._obstore.exceptions.BaseError, ValueError, OSError) as error:
            if found := re.search(r"unknown variant `([a-z_]+)`, expected `service_account`", str(error)):
                raise RemoteError(
                    f'Google credentials of the type "{found[1]}" are not supported. Point '
                    f"{self._cloud.credentials} at a service account's key, or at a user's own login."
                ) from None
            problem = f"the environment's settings for {self.name} are incomplete or wrong"
            raise RemoteError(f"{problem}; check {self._cloud.credentials}") from None

    def _explained(self, error: Exception, use: str) -> Exception:
        kinds, text = self._obstore.exceptions, str(error)
        status = int(found[1]) if (found := _STATUS.search(text)) else None
        if use == "delete" and "(code: " in text:  # S3 reports a refused deletion inside a good reply
            status = 403 if "(code: AccessDenied)" in text else 500
        self._has_answered |= status is not None
        if _NO_BUCKET.search(text):
            return RemoteError(f'the bucket "{self._url.bucket}" does not exist{self._at}; create it first')
        if isinstance(error, FileNotFoundError) and use in ("read", "delete"):
            return AbsentKeyError()
        if _EXPIRED.search(text):
            return RemoteError(f"the credentials for {self.name} have expired; renew them, and try again")
        is_taken = isinstance(error, kinds.AlreadyExistsError | kinds.PreconditionError)
        if is_taken and use == "create" and "ConditionalRequestConflict" not in text:
            return FileExistsError()
        is_denied = isinstance(error, kinds.PermissionDeniedError | kinds.UnauthenticatedError)
        if is_denied or status in (401, 403):
            rights = f"{self._cloud.credentials}, and that they may {_RIGHTS.get(use, 'write to')} the bucket"
            return RemoteError(f"access to {self.name} was denied{self._at}. Check {rights}.")
        if _ELSEWHERE.search(text):
            return RemoteError(f"{self.name} is in another region; set AWS_REGION to the bucket's")
        if isinstance(error, kinds.InvalidPathError):
            return RemoteError(f"{self.name} has a file whose name cannot be a path")
        if status is None:
            what = f"the endpoint, and that credentials are set, such as {self._cloud.credentials}"
            return TransientError(f"cannot reach {self.name}{self._at}. Check the network and {what}.")
        may_pass = status in (404, 408, 409, 429) or (status >= 500 and status != 501)
        kind = TransientError if may_pass or "<Code>RequestTimeout<" in text else RemoteError
        return kind(f"{self.name} answered a request with HTTP status {status}{self._at}")


def _endpoint(cloud: _Cloud) -> str | None:
    """Also checks the settings that obstore would crash on, and print as it did so."""
    for each in ("AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_DEFAULT_REGION"):
        if cloud.store == "S3Store" and not _HEADER.fullmatch(os.environ.get(each, "")):
            raise ArgumentError(f"{each} has a line break or another character that cannot be sent")
    if (name := next(filter(os.environ.get, cloud.endpoints), None)) is None:
        return None
    found = _ENDPOINT.fullmatch(os.environ[name])
    if not found or int(found[1] or 0) > 65_535:
        raise ArgumentError(f"{name} must be like https://HOST or http://HOST:PORT, with no login in it")
    return os.environ[name]


@contextmanager
def local_copy(url: str | os.PathLike[str], *, patterns: Sequence[str] = ()) -> Iterator[Path]:
    """A temporary copy of a file, or of a folder, under its own name.

    Of a folder, only the files that match one of `patterns` are copied, if any is given. A URL with `*` in
    it stands for the folder above that part, with the rest as a pattern that the files must match too.
    """
    given = address = Url.parse(url)
    filters = [any_glob(patterns)] if patterns else []
    if "*" in given.key:
        top, _, _ = given.key.partition("*")[0].rpartition("/")
        address = given.but(key=top)
        filters.append(any_glob([f"./{given.key.removeprefix(top).lstrip('/')}"]))
    parent = BucketPlace(address.parent)
    may_be_file = given.key and given == address and not os.fspath(url).endswith("/")
    if may_be_file and (size := parent.size(address.name)) is not None:
        files = [Listed(address.name, size)]
    else:
        inside = f"{address.name}/" if address.key else ""
        named = ((file, file.key.removeprefix(inside)) for file in files_below(parent, address.name))
        files = [file for file, name in named if all(each.fullmatch(name) for each in filters)]
    if not files:
        matching = f" that matches {' or '.join(patterns)}" if patterns else ""
        raise NotFoundError(f"there is no file to read at {given}{matching}")
    with tempfile.TemporaryDirectory(prefix="tablevault-copy-") as temporary:
        folder = Path(temporary) if address.key else Path(temporary, address.bucket)
        download_files(parent, files, folder)
        yield folder / address.name


def files_in(folder: Path) -> dict[str, Path]:
    """Each file at any depth, by its key."""
    return {each.relative_to(folder).as_posix(): each for each in sorted(folder.rglob("*")) if each.is_file()}


def upload_files(target: Place, files: dict[str, Path]) -> None:
    meter = place.Meter()
    place.for_each(lambda key: target.put(key, files[key], meter), files, meter)


def download_files(source: Place, files: Sequence[Listed], folder: Path) -> None:
    meter = place.Meter()

    def receive(file: Listed) -> None:
        if source.download(file.key, reserved(source, file.key, folder), file.size, meter) is None:
            raise NotFoundError(f"{source.name_of(file.key)} was deleted while it was being copied")

    place.for_each(receive, files, meter)


def reserved(source: Place, key: str, folder: Path) -> Path:
    """A new, empty file in `folder` for a key, which must neither leave it nor take another key's file."""
    if not place.is_safe_key(key) or (os.name == "nt" and escaped(key) != key):
        raise RemoteError(f"{source.name_of(key)} has a name that cannot be a path on this machine")
    try:
        (path := folder / key).parent.mkdir(parents=True, exist_ok=True)
        path.touch(exist_ok=False)
    except OSError as error:
        raise RemoteError(f"cannot make a copy of {source.name_of(key)}: {error.strerror}") from error
    return path


def files_below(source: Place, folder: str) -> list[Listed]:
    """Without the empty keys by which some tools mark a folder."""
    listed = source.listing(folder)
    folders = {folder} | {each.key[:at] for each in listed for at, sign in enumerate(each.key) if sign == "/"}
    return [each for each in listed if each.size or each.key not in folders]
