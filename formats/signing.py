"""Ed25519 signatures over a variant's terms. They are part of its record, so they go wherever it goes."""

import hashlib
import json
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from kerndex.formats.artifact import KernelCallArtifact
from kerndex.formats.changes import terms
from kerndex.formats.errors import Corrupt, InvalidArtifact, LimitExceeded

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

MAX_SIGNATURES = 16
_PURPOSE = b"kerndex signature 1\n"
"""Keeps anything else that a key has signed from passing as a kernel."""


def terms_digest(artifact: KernelCallArtifact) -> str:
    """What a signature covers, and a lock file pins. The payload is in it by its own digest."""
    try:
        text = json.dumps(terms(artifact.record), sort_keys=True, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError):
        raise InvalidArtifact(f"{artifact}: its record holds what JSON cannot") from None
    return hashlib.sha256(text.encode()).hexdigest()


def signatures(artifact: KernelCallArtifact) -> dict[str, str]:
    """By public key, both in hexadecimal. Whether they are valid is another matter."""
    found = artifact.record.get("signatures", {})
    if type(found) is not dict or not all(type(key) is type(value) is str for key, value in found.items()):
        raise InvalidArtifact(f"{artifact}: its signatures are not a table of strings")
    return found


def with_signatures(artifact: KernelCallArtifact, more: Mapping[str, str]) -> Mapping[str, Any]:
    """Its record, with these too."""
    if len(merged := {**signatures(artifact), **more}) > MAX_SIGNATURES:
        raise LimitExceeded(f"{artifact} would have {len(merged)} signatures; the limit is {MAX_SIGNATURES}")
    return {**artifact.record, "signatures": dict(sorted(merged.items()))} if more else artifact.record


def sign(artifact: KernelCallArtifact, key: "Ed25519PrivateKey") -> dict[str, str]:
    return {key.public_key().public_bytes_raw().hex(): key.sign(_PURPOSE + terms_digest(artifact).encode()).hex()}


def is_signed(artifact: KernelCallArtifact, keys: Collection[str]) -> bool:
    given = signatures(artifact)
    return any(_is_valid(key, given[key], terms_digest(artifact)) for key in keys if key in given)


def signers(artifact: KernelCallArtifact) -> list[str]:
    """The keys whose signatures are valid."""
    return [key for key in [*signatures(artifact)][:MAX_SIGNATURES] if is_signed(artifact, [key])]


def check_signatures(artifact: KernelCallArtifact) -> None:
    """Each must be its key's own, whether or not anyone trusts that key."""
    with_signatures(artifact, {})
    for key in signatures(artifact):
        if not is_signed(artifact, [key]):
            raise Corrupt(f"{artifact}: the signature by {key:.16} does not match; it was changed after it was signed")


def _is_valid(key: str, signature: str, digest: str) -> bool:
    return (len(key), len(signature)) == (64, 128) and _verifies(key, signature, digest)


@lru_cache(maxsize=1 << 15)
def _verifies(key: str, signature: str, digest: str) -> bool:
    from cryptography.exceptions import InvalidSignature
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

    try:
        public = Ed25519PublicKey.from_public_bytes(bytes.fromhex(key))
        public.verify(bytes.fromhex(signature), _PURPOSE + digest.encode())
    except (InvalidSignature, ValueError):
        return False
    return True
