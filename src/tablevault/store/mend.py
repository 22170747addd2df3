"""Mend damaged or missing files, when an operation has made the same content again."""

from contextlib import suppress

from tablevault.errors import FormatError
from tablevault.store import disk
from tablevault.store.erase import live_instances
from tablevault.store.instances import Instance
from tablevault.store.objects import Objects
from tablevault.store.store import Store


def mend(store: Store, objects: Objects, previous: Instance | None) -> int:
    """Give every instance good copies of what was found damaged, and count the files.

    Each file is replaced in one step by the content that it should have, so this needs no transaction.
    """
    suspects = objects.damaged | set(previous.damaged_files(objects.is_sound).values() if previous else ())
    if not (good := {checksum for checksum in suspects if objects.adopt(checksum)}):
        return 0
    objects.sync()
    with store.commit_lock():  # so that no instance is deleted or renamed meanwhile
        shared = [
            checksum for checksum in good if not disk.is_intact(store.layout.objects / checksum, checksum)
        ]
        objects.publish(good)
        count, parts = 0, set[str]()
        for instance in live_instances(store):
            if not instance.folder.is_dir():
                continue
            own = ((instance.folder / name, checksum) for name, checksum in instance.info.checksums.items())
            for files in (
                own,
                instance.artifacts(),
            ):  # in this order, since the first has the artifacts' list
                with suppress(FormatError, FileNotFoundError):
                    for path, checksum in files:
                        if checksum in good and not objects.is_sound(path, checksum):
                            disk.replace_with_link(objects.path(checksum), path)
                            count += 1
            with suppress(FormatError, FileNotFoundError):
                parts.update(instance.listed_files() if shared else ())
    return count + len(parts.intersection(shared))
