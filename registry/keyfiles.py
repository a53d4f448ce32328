"""Ed25519 keys in files, as PEM, the way that openssl writes them too."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

from kerndex.formats.errors import ArgumentMismatch
from kerndex.registry.files import Draft, File, check_absent, open_input

_MAX_FILE = 1 << 20
_PEM = re.compile(rb"-----BEGIN [A-Z ]{1,40}-----[^-]*-----END [A-Z ]{1,40}-----")


def keygen(name: File = "kerndex") -> tuple[Path, Path]:
    """Write a new pair to NAME.key, which only its owner can read, and NAME.pub. Returns the two paths."""
    stem = re.sub(r"\.(key|pub)$", "", os.fspath(name))
    private, public = Path(f"{stem}.key"), Path(f"{stem}.pub")
    check_absent([private, public], "choose another name")
    key = Ed25519PrivateKey.generate()
    with Draft(private.parent, 0o600) as secret, Draft(public.parent) as shown:
        secret.file.write(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
        shown.file.write(key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo))
        shown.file.flush()
        secret.name(private)
        shown.name(public)
    return private, public


def read_private(path: File) -> Ed25519PrivateKey:
    blocks = _blocks(path, b"PRIVATE")
    try:
        key = serialization.load_pem_private_key(blocks[0], None)
    except TypeError:
        raise ArgumentMismatch(f"{path} has a password; `openssl pkey -in FILE` prints the key without it") from None
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey) or len(blocks) > 1:
        raise _not_a_key(path, "one private")
    return key


def read_public(paths: Iterable[File]) -> frozenset[str]:
    """In hexadecimal, as records name them. A file may hold several."""
    keys = set()
    for path in paths:
        for block in _blocks(path, b"PUBLIC"):
            try:
                key = serialization.load_pem_public_key(block)
            except (ValueError, UnsupportedAlgorithm):
                key = None
            if not isinstance(key, Ed25519PublicKey):
                raise _not_a_key(path, "a public")
            keys.add(key.public_bytes_raw().hex())
    return frozenset(keys)


def _blocks(path: File, kind: bytes) -> list[bytes]:
    with open_input(os.path.expanduser(path)) as file:
        blocks: list[bytes] = _PEM.findall(text := file.read(_MAX_FILE))
    wanted, other = ("public", b"PRIVATE") if kind == b"PUBLIC" else ("private", b"PUBLIC")
    if other + b" KEY-----" in text and (kind == b"PUBLIC" or kind not in text):
        raise ArgumentMismatch(f"{path} holds a {other.decode().lower()} key, but the {wanted} one is needed here")
    if not (found := [block for block in blocks if kind in block[:60]]) or len(blocks) != text.count(b"-----BEGIN"):
        raise _not_a_key(path, f"a {wanted}")
    return found


def _not_a_key(path: File, wanted: str) -> ArgumentMismatch:
    return ArgumentMismatch(f"{path} is not {wanted} Ed25519 key in PEM; `kerndex keygen` makes a pair")
