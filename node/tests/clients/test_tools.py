"""The AWS CLI, rclone and pyarrow, as they come."""

import os
import subprocess
import sys

import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from pyarrow import fs

from harness import MIB, keys_in, noise


@pytest.fixture
def tree(tmp_path):
    files = {
        "empty": b"",
        "a b+c%.txt": b"odd",
        "Ünï/deep/er.log": b"line\n" * 1000,
        "large.bin": noise("large", 21 * MIB),
    }
    for name, data in {**files, **{f"many/{n}": bytes([n]) for n in range(30)}}.items():
        (tmp_path / "tree" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "tree" / name).write_bytes(data)
    return tmp_path / "tree"


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def run(command, **variables):
    ran = subprocess.run(
        list(map(str, command)), env={**os.environ, **variables}, capture_output=True, text=True, check=False
    )
    assert ran.returncode == 0, ran.stderr
    return ran.stdout + ran.stderr


def test_the_aws_cli_syncs_both_ways(swarm, bucket, tree, tmp_path):
    def sync(node, *args):
        return run(
            [sys.executable, "-m", "awscli", "s3", "sync", "--delete", *args],
            AWS_ENDPOINT_URL=swarm.nodes[node]["s3"],
            AWS_ACCESS_KEY_ID=swarm.key.access_key,
            AWS_SECRET_ACCESS_KEY=swarm.key.secret_key,
            AWS_MAX_ATTEMPTS="1",
        )

    # S3 tells times in whole seconds.
    for path in tree.rglob("*"):
        os.utime(path, (1e9, 1e9))
    sync(0, tree, f"s3://{bucket}/one")
    assert sync(1, tree, f"s3://{bucket}/one") == ""
    (tree / "many/7").unlink()
    (tree / "empty").write_text("no more")
    sync(1, tree, f"s3://{bucket}/one")
    sync(2, f"s3://{bucket}/one", f"s3://{bucket}/two")
    sync(0, f"s3://{bucket}/two", tmp_path / "back")
    assert contents(tmp_path / "back") == contents(tree)


def test_rclone_syncs_and_checks(swarm, tree, tmp_path):
    def rclone(node, *args):
        remote = {"TYPE": "s3", "PROVIDER": "Other", "ENDPOINT": swarm.nodes[node]["s3"]}
        remote |= {"ACCESS_KEY_ID": swarm.key.access_key, "SECRET_ACCESS_KEY": swarm.key.secret_key}
        options = ["-v", "--retries=1", "--low-level-retries=1", "--s3-upload-cutoff=8M"]
        return run(["rclone", *args, *options], **{f"RCLONE_CONFIG_D_{name}": value for name, value in remote.items()})

    rclone(0, "sync", tree, "d:synced")
    assert "nothing to transfer" in rclone(1, "sync", tree, "d:synced")
    (tree / "many/7").unlink()
    os.utime(tree / "empty", (1e9, 1e9))
    rclone(1, "sync", tree, "d:synced")
    checked = rclone(2, "check", tree, "d:synced")
    assert "33 matching files" in checked and "could not be checked" not in checked
    # A file that S3 did not write has no MD5, and must not seem to have a wrong one.
    swarm.put("/synced/empty", b"")
    assert "33 matching files" in rclone(2, "check", tree, "d:synced")
    rclone(0, "sync", "d:synced", tmp_path / "back")
    assert contents(tmp_path / "back") == contents(tree)
    rclone(0, "purge", "d:synced")


def test_pyarrow_writes_a_dataset_that_it_and_sql_read(swarm, s3, bucket):
    def files(node):
        key = {"access_key": swarm.key.access_key, "secret_key": swarm.key.secret_key}
        return fs.S3FileSystem(endpoint_override=swarm.nodes[node]["s3"], region="us-east-1", **key)

    table = pa.table({"n": range(3000), "day": [f"d{n % 3}" for n in range(3000)]})
    ds.write_dataset(
        table, f"{bucket}/t", format="parquet", partitioning=["day"], partitioning_flavor="hive", filesystem=files(0)
    )
    dataset = ds.dataset(f"{bucket}/t", partitioning="hive", filesystem=files(1))
    assert dataset.to_table().sort_by("n").equals(table)
    assert dataset.count_rows(filter=(ds.field("day") == "d1") & (ds.field("n") < 30)) == 10
    script = f'SELECT day, COUNT(*) AS n FROM "/{bucket}/t" WHERE n < 30 GROUP BY day ORDER BY day'
    assert swarm.run("sql", script, "--format", "csv") == b"day,n\nd0,10\nd1,10\nd2,10\n"
    files(2).delete_dir(f"{bucket}/t")
    assert keys_in(s3, bucket) == []
