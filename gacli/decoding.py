"""Name the encoding of a file that a user saved, for one strict decoding."""

WINDOWS = "windows-1252"
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", WINDOWS)


def detect_encoding(sample: bytes) -> str:
    """Return one of `ENCODINGS`. The sample may end in the middle of a character."""
    # One stray byte makes chardet take UTF-8 for Windows-1252, which garbles all the rest
    # without an error. Text that is mostly UTF-8 must decode as that, or be refused.
    text = sample.decode("utf-8", "replace")
    non_ascii = len(text) - len(text.encode("ascii", "ignore"))
    if "\0" not in text and 2 * text.count("\ufffd") <= non_ascii:
        return "utf-8"
    import chardet

    found = chardet.detect(sample, max_bytes=len(sample) + 1, include_encodings=ENCODINGS)
    # chardet names no encoding for text with control characters, such as a closing Ctrl-Z.
    return (found["encoding"] or WINDOWS).lower()
