"""The Symbol font, in which documents often set a minus sign, a unit's μ or a comparison."""

_CHARACTERS = {
    **dict(zip(b"ABCDEFGHIJKLMNOPQRSTUVWXYZ", "ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ", strict=True)),
    **dict(zip(b"abcdefghijklmnopqrstuvwxyz", "αβχδεφγηιϕκλμνοπθρστυϖωξψζ", strict=True)),
    **dict(zip(b"-\xa2\xa3\xa4\xa5\xac\xae\xb0\xb1\xb2\xb3\xb4", "−′≤⁄∞←→°±″≥×", strict=True)),
    **dict(zip(b"\xb5\xb6\xb7\xb8\xb9\xba\xbb\xd6\xd7\xe5\xf2", "∝∂•÷≠≡≈√⋅∑∫", strict=True)),
    **{code: chr(code) for code in b" !#%&()+,./0123456789:;<=>?[]_{|}~"},
}


def symbol(code: int) -> str:
    """The character with this code, to which Word may have added 0xF000. Empty for a rare one."""
    return _CHARACTERS.get(code & 0xFF, "")
