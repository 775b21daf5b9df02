"""The forms of a job's `setup` and `image`."""

import re

_IN_A_REGISTRY = re.compile(
    r"docker://([A-Za-z0-9][A-Za-z0-9.-]*(:[0-9]{1,5})?/)?[a-z0-9][a-z0-9._/-]*"
    r"(:[A-Za-z0-9_][A-Za-z0-9_.-]{0,127})?(@sha256:[0-9a-f]{64})?"
)


def check_environment(setup: str | None, image: str | None) -> None:
    """Raise `ValueError` for what no node could run."""
    if "\0" in f"{setup}{image}":
        raise ValueError("`setup` and `image` cannot hold a NUL character")
    if image and not _IN_A_REGISTRY.fullmatch(image) and ":" in re.sub(r"^(oci|docker)-archive:", "", image):
        raise ValueError(
            f"cannot use the image {image[:80]!r}; write it like docker://python:3.12 or "
            "docker://ghcr.io/team/name:tag, or name a SIF or an OCI archive with no colon in its path"
        )
