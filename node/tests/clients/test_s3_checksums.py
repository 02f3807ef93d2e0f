"""A1: aws-chunked framing and checksums. A body that fails any check stores nothing."""

import base64
import hashlib
import zlib

import pytest
from awscrt import checksums

from harness import MIB, body_of, keys_in, noise, refused
from signing import EMPTY, Signed

DATA = noise("framed", 200_000)
CHUNK_BYTES = 65_536
SUMS = {
    "CRC32": lambda data: zlib.crc32(data).to_bytes(4),
    "CRC32C": lambda data: checksums.crc32c(data).to_bytes(4),
    "CRC64NVME": lambda data: checksums.crc64nvme(data).to_bytes(8),
    "SHA1": lambda data: hashlib.sha1(data).digest(),
    "SHA256": lambda data: hashlib.sha256(data).digest(),
}
SIGNED, WITH_TRAILER = "STREAMING-AWS4-HMAC-SHA256-PAYLOAD", "-TRAILER"
UNSIGNED = "STREAMING-UNSIGNED-PAYLOAD"


def checksum(algorithm, data):
    return base64.b64encode(SUMS[algorithm](data)).decode()


def framed(swarm, bucket, framing, algorithm=None, summed=DATA, data=DATA, chunk_bytes=CHUNK_BYTES):
    """The request, and its chunks. The last holds the trailer."""
    headers = {"Content-Encoding": "aws-chunked", "x-amz-decoded-content-length": str(len(data))}
    if algorithm:
        headers["x-amz-trailer"] = f"x-amz-checksum-{algorithm.lower()}"
    request = Signed(
        swarm.key, "PUT", f"{swarm.nodes[0]['s3']}/{bucket}/a", headers, framing + WITH_TRAILER * bool(algorithm)
    )
    chunks = []
    for chunk in [data[at : at + chunk_bytes] for at in range(0, len(data), chunk_bytes)] + [b""]:
        line = f"{len(chunk):x}"
        if framing == SIGNED:
            line += ";chunk-signature=" + request.chain("PAYLOAD", EMPTY, hashlib.sha256(chunk).hexdigest())
        chunks.append(f"{line}\r\n".encode() + chunk + b"\r\n" * bool(chunk))
    lines = [f"{headers['x-amz-trailer']}:{checksum(algorithm, summed)}"] if algorithm else []
    if lines and framing == SIGNED:
        lines.append(
            "x-amz-trailer-signature:" + request.chain("TRAILER", hashlib.sha256(f"{lines[0]}\n".encode()).hexdigest())
        )
    chunks[-1] += "".join(f"{line}\r\n" for line in [*lines, ""]).encode()
    return request, chunks


@pytest.mark.parametrize("framing", [SIGNED, UNSIGNED])
@pytest.mark.parametrize("algorithm", ["CRC32", "CRC64NVME"])
def test_a1_a_framed_body_is_stored_as_it_was_meant_or_not_at_all(swarm, s3, bucket, framing, algorithm):
    request, chunks = framed(swarm, bucket, framing, algorithm, summed=b"something else")
    assert "<Code>BadDigest<" in request.send(b"".join(chunks)).text
    request, chunks = framed(swarm, bucket, framing, algorithm)
    for cut in [1, len(chunks) - 1]:
        assert "<Code>IncompleteBody<" in request.send(b"".join(chunks[:cut])).text
    assert keys_in(s3, bucket) == []

    assert request.send(b"".join(chunks)).status_code == 200
    stored = s3.get_object(Bucket=bucket, Key="a", ChecksumMode="ENABLED")
    assert (stored["Body"].read(), stored[f"Checksum{algorithm}"]) == (DATA, checksum(algorithm, DATA))
    assert "ContentEncoding" not in stored


def test_a1_signed_chunks_cannot_be_changed_or_left_out(swarm, s3, bucket):
    request, chunks = framed(swarm, bucket, SIGNED)
    whole = b"".join(chunks)
    assert "SignatureDoesNotMatch" in request.send(whole.replace(DATA[100:110], bytes(10))).text
    assert "IncompleteBody" in request.send(b"".join(chunks[:2])).text
    assert keys_in(s3, bucket) == []
    assert request.send(whole).status_code == 200
    assert body_of(s3, bucket, "a") == DATA


def test_only_a_signed_chunk_is_held_whole_and_so_has_a_limit(swarm, s3, bucket):
    data = noise("one chunk", 20 * MIB)
    request, chunks = framed(swarm, bucket, SIGNED, "CRC32", data, data, chunk_bytes=len(data))
    assert "EntityTooLarge" in request.send(b"".join(chunks)).text
    request, chunks = framed(swarm, bucket, UNSIGNED, "CRC32", data, data, chunk_bytes=len(data))
    assert request.send(b"".join(chunks)).status_code == 200
    assert body_of(s3, bucket, "a") == data


@pytest.mark.parametrize("algorithm", SUMS)
def test_a_checksum_in_a_header_is_checked_and_kept(s3, bucket, algorithm):
    it, field = {"Bucket": bucket, "Key": "a"}, f"Checksum{algorithm}"
    with refused("BadDigest"):
        s3.put_object(**it, Body=DATA, **{field: checksum(algorithm, b"other")})
    assert keys_in(s3, bucket) == []
    assert s3.put_object(**it, Body=DATA, ChecksumAlgorithm=algorithm)[field] == checksum(algorithm, DATA)
    told = s3.get_object_attributes(**it, ObjectAttributes=["Checksum", "ETag"])
    assert (told["Checksum"][field], told["ETag"]) == (checksum(algorithm, DATA), hashlib.md5(DATA).hexdigest())


def test_a_wrong_md5_or_signed_hash_stores_nothing(swarm, s3, bucket):
    with refused("BadDigest"):
        s3.put_object(Bucket=bucket, Key="a", Body=DATA, ContentMD5=base64.b64encode(bytes(16)).decode())
    request = Signed(swarm.key, "PUT", f"{swarm.nodes[0]['s3']}/{bucket}/a", payload=EMPTY)
    assert "XAmzContentSHA256Mismatch" in request.send(DATA).text
    assert keys_in(s3, bucket) == []
