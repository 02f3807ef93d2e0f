"""Buckets and objects, through boto3."""

import base64
import hashlib
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import requests
from botocore.exceptions import ClientError

from harness import MIB, body_of, eventually, keys_in, noise, refused
from signing import Signed


def md5_tag(data):
    return f'"{hashlib.md5(data).hexdigest()}"'


@pytest.mark.parametrize("length", [0, 1, 70_000, 17 * MIB])
def test_an_object_reads_back_through_any_node_and_as_a_file(swarm, s3, bucket, length):
    data = noise(length, length)
    assert s3.put_object(Bucket=bucket, Key="a", Body=data)["ETag"] == md5_tag(data)
    assert body_of(swarm.s3(1), bucket, "a") == data
    assert swarm.run("cat", f"/{bucket}/a") == data
    [listed] = swarm.s3(2).list_objects_v2(Bucket=bucket)["Contents"]
    assert (listed["ETag"], listed["Size"]) == (md5_tag(data), length)


def test_what_s3_writes_sql_reads_and_what_sql_writes_s3_reads(swarm, s3, bucket):
    s3.put_object(Bucket=bucket, Key="in.csv", Body=b"n\n1\n2\n")
    swarm.run("sql", f'SELECT SUM(n) AS total FROM "/{bucket}/in.csv"; OUTPUT TO "/{bucket}/out.csv"')
    assert body_of(s3, bucket, "out.csv") == b"total\n3\n"


def test_an_etag_changes_with_the_bytes_and_is_an_md5_only_where_that_is_true(swarm, s3, bucket):
    path, tags = f"/{bucket}/log", [s3.put_object(Bucket=bucket, Key="log", Body=b"ab", Metadata={"k": "v"})["ETag"]]
    for change in [("append", path), ("trim", path, "--before", 1)]:
        swarm.run(*change, feed=b"cd")
        head = s3.head_object(Bucket=bucket, Key="log", ChecksumMode="ENABLED")
        assert head["ETag"] not in tags and "-" in head["ETag"]
        assert "ChecksumCRC32" not in head and head["Metadata"] == {"k": "v"}
        tags.append(head["ETag"])
    assert body_of(s3, bucket, "log", Range="bytes=0-1") == b"bc"
    for name in "ab":
        swarm.put(f"/{bucket}/{name}", name.encode())
    assert len({it["ETag"] for it in s3.list_objects_v2(Bucket=bucket)["Contents"]}) == 3


@pytest.mark.parametrize("more", [{}, {"ChecksumAlgorithm": "SHA1"}])
def test_a_copy_onto_itself_loses_no_append(swarm, s3, bucket, more):
    s3.put_object(Bucket=bucket, Key="log")
    with ThreadPoolExecutor(1) as pool:
        appends = [pool.submit(swarm.http, "POST", f"/v1/files/{bucket}/log", 1, data=b"x") for _ in range(50)]
        while not appends[-1].done():
            try:
                s3.copy_object(
                    Bucket=bucket, Key="log", CopySource=f"{bucket}/log", MetadataDirective="REPLACE", **more
                )
            except ClientError as error:
                assert error.response["Error"]["Code"] == "ConditionalRequestConflict"
    assert body_of(s3, bucket, "log") == b"x" * 50


def test_a_folder_is_a_bucket_and_stays_one_until_it_is_deleted(swarm, s3):
    swarm.put("/My_Logs/a", b"x")
    assert "My_Logs" in [it["Name"] for it in s3.list_buckets()["Buckets"]]
    with refused("BucketNotEmpty"):
        s3.delete_bucket(Bucket="My_Logs")
    s3.delete_object(Bucket="My_Logs", Key="a")
    assert keys_in(s3, "My_Logs") == []
    s3.delete_bucket(Bucket="My_Logs")
    for call in [s3.put_object, s3.get_object, s3.delete_object]:
        with refused("NoSuchBucket"):
            call(Bucket="My_Logs", Key="a")
    with refused("InvalidBucketName"):
        s3.create_bucket(Bucket="My_Logs")


@pytest.mark.parametrize("listing", ["list_objects", "list_objects_v2"])
def test_a2_odd_keys_are_all_distinct_and_never_paths_on_a_disk(swarm, s3, bucket, listing):
    keys = ["a", "a/", "a/b", "a//b", "../x", "a+b", "100%", "Ünï", "a b", "/", "x\ty", "k" * 1024]
    for key in keys:
        s3.put_object(Bucket=bucket, Key=key, Body=key.encode())
    assert [body_of(swarm.s3(1), bucket, key).decode() for key in keys] == keys
    assert keys_in(s3, bucket, listing, PaginationConfig={"PageSize": 1}) == sorted(keys)
    assert not {"x", "a+b", "100%", "Ünï"} & {path.name for path in swarm.folder.parent.rglob("*")}
    with refused("KeyTooLongError"):
        s3.put_object(Bucket=bucket, Key="k" * 1025)


@pytest.mark.parametrize("listing", ["list_objects", "list_objects_v2"])
def test_a3_pages_of_one_key_miss_nothing(s3, bucket, listing):
    keys = ["d/a/1", "d/a/2", "d/ab/3"]
    for key in [*keys, "d/b"]:
        s3.put_object(Bucket=bucket, Key=key)
    by_one = {"Prefix": "d/a", "PaginationConfig": {"PageSize": 1}}
    assert keys_in(s3, bucket, listing, **by_one) == keys
    assert keys_in(s3, bucket, listing, Delimiter="/", **by_one) == ["d/a/", "d/ab/"]
    assert keys_in(s3, bucket, listing, Delimiter="b/", **by_one) == ["d/a/1", "d/a/2", "d/ab/"]


def test_a4_of_racing_creations_through_three_nodes_exactly_one_wins(swarm, bucket):
    clients = [swarm.s3(node) for node in [0, 1, 2] * 2]

    def create(key, number):
        try:
            clients[number].put_object(Bucket=bucket, Key=key, Body=str(number), IfNoneMatch="*")
            return str(number)
        except ClientError as error:
            assert error.response["Error"]["Code"] == "PreconditionFailed"

    with ThreadPoolExecutor(len(clients)) as pool:
        for key in map(str, range(20)):
            winners = filter(None, pool.map(create, [key] * len(clients), range(len(clients))))
            assert list(winners) == [body_of(clients[0], bucket, key).decode()]


def test_a_counter_that_is_raised_by_if_match_loses_no_step(swarm, s3, bucket):
    s3.put_object(Bucket=bucket, Key="n", Body=b"0")

    def raise_by_ten(client):
        left = 10
        while left:
            old = client.get_object(Bucket=bucket, Key="n")
            try:
                client.put_object(Bucket=bucket, Key="n", Body=str(int(old["Body"].read()) + 1), IfMatch=old["ETag"])
                left -= 1
            except ClientError as error:
                assert error.response["Error"]["Code"] == "PreconditionFailed"

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(raise_by_ten, map(swarm.s3, range(3))))
    assert body_of(s3, bucket, "n") == b"30"


def test_ranges_and_conditional_reads(s3, bucket):
    it = {"Bucket": bucket, "Key": "a"}
    tag = s3.put_object(**it, Body=b"0123456789")["ETag"]
    for wanted, expected in [("2-4", b"234"), ("8-", b"89"), ("-3", b"789"), ("9-99", b"9")]:
        assert body_of(s3, bucket, "a", Range=f"bytes={wanted}", IfMatch=tag) == expected
    modified = s3.head_object(**it)["LastModified"]
    for code, condition in [
        ("InvalidRange", {"Range": "bytes=10-"}),
        ("PreconditionFailed", {"IfMatch": '"other"'}),
        ("PreconditionFailed", {"IfUnmodifiedSince": modified - timedelta(seconds=1)}),
        ("304", {"IfNoneMatch": f'"other", {tag}'}),
        ("304", {"IfModifiedSince": modified}),
    ]:
        with refused(code):
            s3.get_object(**it, **condition)


def test_metadata_headers_and_tags_are_kept_copied_and_replaced(swarm, s3, bucket):
    headers = {
        "ContentType": "text/csv",
        "CacheControl": "no-cache",
        "ContentEncoding": "gzip",
        "Metadata": {"big": "x" * 1900},
    }
    tag = s3.put_object(Bucket=bucket, Key="a", Body=b"x", Tagging="team=a%20b", **headers)["ETag"]
    s3.copy_object(Bucket=bucket, Key="b", CopySource=f"{bucket}/a")
    assert headers.items() <= swarm.s3(1).head_object(Bucket=bucket, Key="b").items()
    assert s3.get_object_tagging(Bucket=bucket, Key="b")["TagSet"] == [{"Key": "team", "Value": "a b"}]

    tags = [{"Key": f"{n}" * 128, "Value": "é" * 256} for n in range(10)]
    s3.put_object_tagging(Bucket=bucket, Key="a", Tagging={"TagSet": tags})
    assert swarm.s3(2).get_object_tagging(Bucket=bucket, Key="a")["TagSet"] == tags
    assert {**headers, "ETag": tag}.items() <= s3.head_object(Bucket=bucket, Key="a").items()

    s3.copy_object(Bucket=bucket, Key="a", CopySource=f"{bucket}/a", MetadataDirective="REPLACE", Metadata={"k": "v"})
    assert s3.head_object(Bucket=bucket, Key="a")["Metadata"] == {"k": "v"}
    with refused("MetadataTooLarge"):
        s3.put_object(Bucket=bucket, Key="c", Metadata={"big": "x" * 2048})


def test_tagging_and_a_copy_onto_itself_do_not_undo_each_other(swarm, s3, bucket):
    where, other = {"Bucket": bucket, "Key": "a"}, swarm.s3(1)
    s3.put_object(**where)

    def lands(write, **more):
        try:
            return write(**where, **more)
        except ClientError as error:
            assert error.response["Error"]["Code"] == "ConditionalRequestConflict"
            return None

    def tag():
        for number in range(60):
            tags = [{"Key": "n", "Value": str(number)}]
            if lands(other.put_object_tagging, Tagging={"TagSet": tags}):
                assert other.get_object_tagging(**where)["TagSet"] == tags

    with ThreadPoolExecutor(1) as pool:
        tagging = pool.submit(tag)
        for number in range(60):
            metadata = {"n": str(number)}
            if lands(s3.copy_object, CopySource=f"{bucket}/a", MetadataDirective="REPLACE", Metadata=metadata):
                assert s3.head_object(**where)["Metadata"] == metadata
        tagging.result()


def test_deletes_singly_in_batches_and_on_condition(swarm, s3, bucket):
    for key in "abc":
        s3.put_object(Bucket=bucket, Key=key, Body=key)
    with refused("PreconditionFailed"):
        s3.delete_object(Bucket=bucket, Key="a", IfMatch=md5_tag(b"b"))
    garbled = {"Content-MD5": base64.b64encode(bytes(16)).decode()}
    request = Signed(swarm.key, "POST", f"{swarm.nodes[0]['s3']}/{bucket}?delete", garbled)
    assert "BadDigest" in request.send(b"<Delete><Object><Key>a</Key></Object></Delete>").text
    assert keys_in(s3, bucket) == ["a", "b", "c"]

    s3.delete_object(Bucket=bucket, Key="a", IfMatch=md5_tag(b"a"))
    answer = s3.delete_objects(
        Bucket=bucket, Delete={"Objects": [{"Key": "b"}, {"Key": "absent"}, {"Key": "c", "Size": 9}]}
    )
    assert [it["Key"] for it in answer["Deleted"]] == ["b", "absent"]
    assert [(it["Key"], it["Code"]) for it in answer["Errors"]] == [("c", "PreconditionFailed")]
    assert keys_in(s3, bucket) == ["c"]


def test_an_append_lands_only_at_the_end(swarm, s3, bucket):
    it = {"Bucket": bucket, "Key": "log"}
    s3.put_object(**it, Body=b"one\n", WriteOffsetBytes=0, ContentType="text/plain")
    answer = swarm.s3(1).put_object(**it, Body=b"two\n", WriteOffsetBytes=4)
    for offset in [0, 4, 9]:
        with refused("InvalidWriteOffset"):
            s3.put_object(**it, Body=b"two\n", WriteOffsetBytes=offset)
    head = s3.head_object(**it)
    assert (head["ETag"], head["ContentLength"], head["ContentType"]) == (answer["ETag"], answer["Size"], "text/plain")
    assert body_of(s3, bucket, "log") == b"one\ntwo\n"
    swarm.run("seal", f"/{bucket}/log")
    with refused("InvalidObjectState"):
        s3.put_object(**it, Body=b"x", WriteOffsetBytes=8)


@pytest.mark.parametrize("version", ["s3", "s3v4"])
def test_a_presigned_url_does_what_was_signed_and_no_more(swarm, s3, bucket, version):
    def url(operation, key="a", seconds=600, **more):
        wanted = {"Bucket": bucket, "Key": key, **more}
        return swarm.s3(signature_version=version).generate_presigned_url(operation, wanted, seconds)

    assert requests.put(url("put_object"), data=b"secret").status_code == 200
    answer = requests.get(url("get_object", ResponseContentType="text/csv"))
    assert (answer.content, answer.headers["content-type"]) == (b"secret", "text/csv")
    assert requests.get(url("get_object").replace("/a?", "/b?")).status_code == 403
    assert requests.get(url("get_object") + "&tagging&tagging").status_code in (400, 403)
    brief = url("get_object", seconds=1)
    eventually("it has expired", lambda: requests.get(brief).status_code == 403)
    assert requests.put(url("put_object", "b"), headers={"x-amz-copy-source": f"{bucket}/a"}).status_code == 403
    assert keys_in(s3, bucket) == ["a"]


def test_what_is_not_supported_says_so_and_changes_nothing(swarm, s3, bucket):
    it = {"Bucket": bucket, "Key": "a"}
    s3.put_object(**it, Body=b"kept", ACL="private", StorageClass="STANDARD")
    for wish in [
        {"ServerSideEncryption": "AES256"},
        {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "k" * 32},
        {"ACL": "public-read"},
        {"GrantRead": "id=x"},
        {"StorageClass": "GLACIER"},
        {"ObjectLockLegalHoldStatus": "ON"},
        {"WebsiteRedirectLocation": "/b"},
        {"ExpectedBucketOwner": "1"},
    ]:
        for call in [s3.put_object, s3.create_multipart_upload]:
            with refused("NotImplemented"):
                call(**it, **wish)
    for call in [
        lambda: s3.delete_object(**it, VersionId="3"),
        lambda: s3.get_object(**it, VersionId="3"),
        lambda: s3.copy_object(Bucket=bucket, Key="b", CopySource={**it, "VersionId": "3"}),
        lambda: s3.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"}),
        lambda: s3.put_bucket_policy(Bucket=bucket, Policy="{}"),
        lambda: s3.create_bucket(Bucket="locked", ObjectLockEnabledForBucket=True),
    ]:
        with refused("NotImplemented"):
            call()
    url = f"{swarm.nodes[0]['s3']}/{bucket}"
    for method, rest, headers in [
        ("PUT", "/a?somethingNew", {}),
        ("PUT", "/a?uploadId=1", {}),
        ("DELETE", "/a?uploadid=1", {}),
        ("DELETE", "?versioning", {}),
        ("PUT", "/a", {"Content-Range": "bytes 4-4/5"}),
        ("PUT", "/b", {"x-amz-copy-source": f"{bucket}/a", "x-amz-write-offset-bytes": "4"}),
        ("DELETE", "/a", {"If-None-Match": "*"}),
    ]:
        assert Signed(swarm.key, method, url + rest, headers).send().status_code == 501, (rest, headers)
    assert requests.post(url, files={"file": b"x"}, data={"key": "a"}).status_code == 501
    assert (keys_in(s3, bucket), body_of(s3, bucket, "a")) == (["a"], b"kept")


def test_a_connection_ends_after_an_empty_body_that_expected_to_be_asked_for(swarm, bucket):
    answer = Signed(swarm.key, "PUT", f"{swarm.nodes[0]['s3']}/{bucket}/a", {"Expect": "100-continue"}).send()
    assert (answer.status_code, answer.headers["connection"]) == (200, "close")
