"""The failures of a remote that a caller may want to tell apart."""

from collections.abc import Iterable

from tablevault.errors import FormatError, StorageError, TableVaultError


class RemoteError(StorageError):
    """A folder or a bucket cannot be reached, or refuses a request."""


class TransientError(RemoteError):
    """A request failed in a way that may pass. It may have taken effect all the same."""


class BehindError(TableVaultError):
    """The log has entries that the writer has not read, so nothing was committed. Read them and try again."""


class ReplacedError(FormatError):
    """The remote no longer has the entry that was last read from it."""


class MissingObjectsError(FormatError):
    """The remote has no sound copy of the objects in `hashes`."""

    def __init__(self, message: str, hashes: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.hashes = frozenset(hashes)
