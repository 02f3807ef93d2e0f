"""A node as an operator starts it: certificates, a configuration file, and its log."""

import json
import os
import stat
import subprocess

import pytest
import requests

from harness import Key, body_of, dunlin, eventually, flight_client, noise, s3_client


def certify(folder, name):
    chain, key = folder / f"{name}.crt", folder / f"{name}.key"
    options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *options.split(), "-out", chain, "-keyout", key], check=True, capture_output=True)
    return chain, key


def test_each_gateway_speaks_tls_and_no_secret_is_written_down(tmp_path):
    (common, common_key), (own, own_key) = certify(tmp_path, "common"), certify(tmp_path, "s3")
    config, log = tmp_path / "node.toml", tmp_path / "log"
    config.write_text(
        f'dir = "{tmp_path}/node"\nlisten = "127.0.0.1:0"\ntls_cert = "{common}"\ntls_key = "{common_key}"\n'
    )
    command = [
        os.environ["DUNLIN_BIN"],
        "node",
        "--init",
        "--config",
        config,
        "--log-format=json",
        f"--tls-cert=s3={own}",
        f"--tls-key=s3={own_key}",
    ]

    def events(message):
        lines = log.read_text().split("\n")[:-1]
        return [event for event in map(json.loads, lines) if event.get("message") == message]

    with (
        log.open("w") as stderr,
        subprocess.Popen(command, stderr=stderr, env={**os.environ, "DUNLIN_LOG": "trace"}) as node,
    ):
        try:
            eventually("the node is up", lambda: events("the node is up"))
            [urls], secret_file = events("the node is up"), tmp_path / "node/secret"
            key = Key(
                **json.loads(
                    dunlin(
                        "keys", "create", "k", "--json", "--connect", urls["address"], "--secret-file", secret_file
                    ).stdout
                )
            )
            s3, data = s3_client(urls["s3"], key, verify=str(own)), noise("tls", 3_000_000)
            s3.create_bucket(Bucket="tls")
            # Over TLS boto3 sends aws-chunked, with a trailer.
            s3.put_object(Bucket="tls", Key="a", Body=data)
            presigned = s3.generate_presigned_url("get_object", {"Bucket": "tls", "Key": "a"})
            assert body_of(s3, "tls", "a") == requests.get(presigned, verify=own).content == data
            auth = (key.access_key, key.secret_key)
            answer = requests.get(urls["http"] + "/v1/files/tls/a", auth=auth, verify=common)
            assert answer.content == data
            with flight_client(
                urls["flight"], key, **{"adbc.flight.sql.client_option.tls_root_certs": common.read_text()}
            ) as connection:
                assert connection.adbc_get_table_types() == ["TABLE"]
            with pytest.raises(requests.exceptions.SSLError):
                requests.get(urls["s3"], verify=common)
            with pytest.raises(requests.ConnectionError):
                requests.get(urls["http"].replace("https", "http") + "/health")
        finally:
            node.terminate()
    assert node.returncode == 0
    assert {"operation": "PutObject", "path": "/tls/a", "key": key.access_key, "status": 200}.items() <= events(
        "a request was answered"
    )[1].items()

    token, signature = answer.request.headers["Authorization"].split()[1], presigned.split("Signature=")[1][:20]
    for secret in [
        key.secret_key,
        token[:-4],
        signature,
        secret_file.read_text().strip(),
        own_key.read_text().split()[3],
    ]:
        assert secret not in log.read_text()
    assert not any(
        key.secret_key.encode() in path.read_bytes() for path in (tmp_path / "node").rglob("*") if path.is_file()
    )
    assert [stat.S_IMODE(path.stat().st_mode) for path in [secret_file.parent, secret_file]] == [0o700, 0o600]


def test_a_wrong_certificate_or_address_is_named(swarm, tmp_path):
    (chain, key), (_, other_key) = certify(tmp_path, "one"), certify(tmp_path, "other")
    for flags, cause in [
        (["--tls-cert", chain], "both --tls-cert and --tls-key"),
        (["--tls-cert", key, "--tls-key", key], "has no certificate"),
        (["--tls-cert", chain, "--tls-key", other_key], "does not go with"),
        (["--s3", "nonsense"], "HOST:PORT"),
        (["--s3", swarm.address("s3")], "in use"),
    ]:
        ran = dunlin(
            "node", "--init", "--dir", tmp_path / "node", "--listen", "127.0.0.1:0", *flags, text=True, timeout=120
        )
        assert ran.returncode in (1, 2) and cause in ran.stderr, ran.stderr
