"""The one place where bytes that people wrote become text."""


def decode_text(raw: bytes) -> str:
    """Decode UTF-8, with or without a byte-order mark. Anything else raises a `ValueError` that says what to do."""
    try:
        text = raw.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8; save the file as UTF-8") from None
    if "\0" in text:
        raise ValueError("it holds a NUL character, which plain text does not; save the file as UTF-8")
    return text
