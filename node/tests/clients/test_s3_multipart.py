"""Multipart uploads, across nodes and their deaths."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import MIB, body_of, eventually, keys_in, noise, refused
from test_s3_checksums import SUMS, checksum

PARTS = [noise(1, 5 * MIB), noise(2, 5 * MIB + 1), b"the end"]


def begin(s3, bucket, key="a", **more):
    return {
        "Bucket": bucket,
        "Key": key,
        "UploadId": s3.create_multipart_upload(Bucket=bucket, Key=key, **more)["UploadId"],
    }


def upload(clients, it, parts, **more):
    """Part n goes through client n."""
    listed = []
    for number, part in enumerate(parts, 1):
        answer = clients[number % len(clients)].upload_part(**it, PartNumber=number, Body=part, **more)
        listed.append(
            {"PartNumber": number, **{name: answer[name] for name in answer if name.startswith(("ETag", "Checksum"))}}
        )
    return {"MultipartUpload": {"Parts": listed}}


def test_parts_through_three_nodes_become_an_object_with_no_byte_copied(start):
    swarm = start()
    clients = [swarm.s3(node) for node in range(3)]
    clients[0].create_bucket(Bucket="big")
    it = begin(clients[0], "big", Metadata={"k": "v"})
    parts = upload(clients, it, PARTS)
    assert [part["Size"] for part in clients[1].list_parts(**it)["Parts"]] == list(map(len, PARTS))
    eventually("every copy is stored", lambda: swarm.stored_bytes() > 30 * MIB)
    before = swarm.stored_bytes()

    tag = clients[2].complete_multipart_upload(**it, **parts)["ETag"]
    assert swarm.stored_bytes() < before + MIB
    assert tag == f'"{hashlib.md5(b"".join(hashlib.md5(part).digest() for part in PARTS)).hexdigest()}-3"'
    assert body_of(clients[0], "big", "a") == b"".join(PARTS)
    second = clients[1].get_object(Bucket="big", Key="a", PartNumber=2)
    assert (second["Body"].read(), second["PartsCount"], second["Metadata"]) == (PARTS[1], 3, {"k": "v"})
    assert "Uploads" not in clients[0].list_multipart_uploads(Bucket="big")


def test_an_upload_survives_the_death_of_the_node_that_began_it(start):
    swarm = start()
    first, second, third = (swarm.s3(node) for node in range(3))
    first.create_bucket(Bucket="big")
    it = begin(first, "big")
    parts = upload([first], it, PARTS[:1])
    swarm.kill(0)
    for number in [2, 3]:
        tag = second.upload_part(**it, PartNumber=number, Body=PARTS[number - 1])["ETag"]
        parts["MultipartUpload"]["Parts"].append({"PartNumber": number, "ETag": tag})
    third.complete_multipart_upload(**it, **parts)
    assert body_of(second, "big", "a") == b"".join(PARTS)


def test_a5_the_same_completion_twice_makes_one_object(swarm, s3, bucket):
    clients, it = [swarm.s3(node) for node in range(3)], begin(s3, bucket)
    parts = upload([s3], it, PARTS[1:])

    def complete(client):
        return client.complete_multipart_upload(**it, **parts, IfNoneMatch="*")["ETag"]

    with ThreadPoolExecutor(3) as pool:
        tags = set(pool.map(complete, clients))
    file = swarm.json("stat", f"/{bucket}/a")
    assert tags == {complete(s3)}
    assert swarm.json("stat", f"/{bucket}/a")["version"] == file["version"]
    assert (keys_in(s3, bucket), body_of(s3, bucket, "a")) == (["a"], b"".join(PARTS[1:]))

    s3.put_object(Bucket=bucket, Key="a", Body=b"newer")
    with refused("NoSuchUpload"):
        s3.complete_multipart_upload(**it, **parts)
    assert body_of(s3, bucket, "a") == b"newer"


def test_space_comes_back_when_an_upload_ends_and_not_before(start):
    swarm = start("gc_after=1s")
    s3 = swarm.s3()
    s3.create_bucket(Bucket="big")
    slow, aborted = begin(s3, "big", "slow"), begin(s3, "big", "aborted")
    upload([s3], slow, [PARTS[1]])
    parts = upload([s3], slow, [PARTS[0]])
    swarm.run("settings", "set", "upload_retention=10s")
    abandoned = begin(s3, "big", "abandoned")
    for it in [abandoned, aborted]:
        upload([s3], it, PARTS[:1])
    s3.abort_multipart_upload(**aborted)

    eventually("two uploads' space is back", lambda: swarm.stored_bytes() < 31 * MIB)
    assert [it["Key"] for it in s3.list_multipart_uploads(Bucket="big")["Uploads"]] == ["slow"]
    for it in [abandoned, aborted]:
        with refused("NoSuchUpload"):
            s3.complete_multipart_upload(**it, **parts)
    s3.complete_multipart_upload(**slow, **parts)
    eventually("the part that was replaced is gone", lambda: swarm.stored_bytes() < 16 * MIB)
    assert body_of(s3, "big", "slow") == PARTS[0]


def test_a_wrong_completion_leaves_the_upload_as_it_was(s3, bucket):
    it = begin(s3, bucket)
    one, two = upload([s3], it, [b"one", b"two"])["MultipartUpload"]["Parts"]
    s3.put_object(Bucket=bucket, Key="a", Body=b"old")
    for code, parts, more in [
        ("EntityTooSmall", [one, two], {}),
        ("InvalidPartOrder", [two, one], {}),
        ("InvalidPart", [{**one, "ETag": two["ETag"]}], {}),
        ("InvalidPart", [{**one, "PartNumber": 3}], {}),
        ("PreconditionFailed", [two], {"IfNoneMatch": "*"}),
    ]:
        with refused(code):
            s3.complete_multipart_upload(**it, MultipartUpload={"Parts": parts}, **more)
    s3.complete_multipart_upload(**it, MultipartUpload={"Parts": [two]})
    assert body_of(s3, bucket, "a") == b"two"


@pytest.mark.parametrize(
    ("algorithm", "kind"), [("CRC32", "FULL_OBJECT"), ("CRC64NVME", "FULL_OBJECT"), ("SHA256", "COMPOSITE")]
)
def test_the_checksum_of_an_upload_is_that_of_aws(s3, bucket, algorithm, kind):
    it, field = begin(s3, bucket, ChecksumAlgorithm=algorithm, ChecksumType=kind), f"Checksum{algorithm}"
    parts = upload([s3], it, PARTS[1:], ChecksumAlgorithm=algorithm)
    expected = checksum(algorithm, b"".join(PARTS[1:]))
    if kind == "COMPOSITE":
        expected = checksum(algorithm, b"".join(map(SUMS[algorithm], PARTS[1:]))) + "-2"
    with refused("BadDigest"):
        s3.complete_multipart_upload(**it, **parts, **{field: checksum(algorithm, b"other")})
    s3.complete_multipart_upload(**it, **parts, **{field: expected})
    assert s3.head_object(Bucket=bucket, Key="a", ChecksumMode="ENABLED")[field] == expected


def test_uploads_are_listed_in_pages_and_parts_can_be_copied(s3, bucket):
    uploads = [begin(s3, bucket, key) for key in ["a", "a", "d/1", "d/2", "e"]]
    pages = s3.get_paginator("list_multipart_uploads").paginate(
        Bucket=bucket, Delimiter="/", PaginationConfig={"PageSize": 1}
    )
    listed = [
        it.get("UploadId") or it["Prefix"] for page in pages for it in page.get("Uploads") or page["CommonPrefixes"]
    ]
    assert listed == [uploads[0]["UploadId"], uploads[1]["UploadId"], "d/", uploads[4]["UploadId"]]

    s3.put_object(Bucket=bucket, Key="source", Body=b"0123456789")
    copied = s3.upload_part_copy(**uploads[0], PartNumber=7, CopySource=f"{bucket}/source", CopySourceRange="bytes=2-4")
    s3.complete_multipart_upload(
        **uploads[0], MultipartUpload={"Parts": [{"PartNumber": 7, "ETag": copied["CopyPartResult"]["ETag"]}]}
    )
    assert body_of(s3, bucket, "a") == b"234"
