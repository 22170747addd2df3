"""The name of an artifact's file, which Windows and macOS can hold too. Cells and hashes have its own."""

import hashlib
import os
import re

DEVICE = re.compile(r"con|conin\$|conout\$|prn|aux|nul|(?:com|lpt)[0-9¹²³]", re.I | re.A)
"""The names that Windows reserves, with any extension."""
_UNFIT = re.compile(rf'[\x00-\x1f<>:"\\|?*]|[. ]\Z|^(?:{DEVICE.pattern})(?= *(?:\.|\Z))', DEVICE.flags)
_MOST_BYTES = 255


def escaped(name: str) -> str:
    """`what?.txt` becomes `what~3F~.txt`, and `aux.txt` `au~78~.txt`. `name` may have folders."""
    if "/" in name:
        return "/".join(map(escaped, name.split("/")))
    result = _UNFIT.sub(lambda found: f"{found[0][:-1]}~{ord(found[0][-1]):02X}~", name)
    if result != name and len(data := os.fsencode(result)) > _MOST_BYTES:
        return hashlib.sha256(data).hexdigest()[:32] + os.path.splitext(result)[1][:16]
    return result


def unescaped(name: str) -> str:
    original = re.sub("~([0-9A-F]{2})~", lambda found: chr(int(found[1], 16)), name)
    return original if escaped(original) == name else name


def path_of(folder: str | os.PathLike[str], name: str) -> str:
    """Where an artifact lies. Releases before 0.3 escaped no name."""
    is_as_given = (file := escaped(name)) != name and os.name != "nt" and os.path.isfile(f"{folder}/{name}")
    return os.path.join(folder, name if is_as_given else file.replace("/", os.sep))
