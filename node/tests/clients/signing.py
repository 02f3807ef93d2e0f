"""Requests that no client would make as they are, signed as S3 wants."""

import hashlib
import hmac

import requests
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

EMPTY = hashlib.sha256().hexdigest()


class Signer(S3SigV4Auth):
    def __init__(self, key, payload):
        super().__init__(Credentials(key.access_key, key.secret_key), "s3", "us-east-1")
        self.claimed = payload

    def payload(self, request):
        return self.claimed


class Signed:
    def __init__(self, key, method, url, headers=None, payload="UNSIGNED-PAYLOAD"):
        self.key, self.request = key, AWSRequest(method, url, headers=headers)
        Signer(key, payload).add_auth(self.request)
        self.headers = dict(self.request.headers)
        self.last = self.headers["Authorization"].rsplit("=", 1)[1]

    def chain(self, kind, *hashes):
        """The signature of the next chunk, or of the trailer."""
        time = self.headers["X-Amz-Date"]
        scope = [time[:8], "us-east-1", "s3", "aws4_request"]
        text = "\n".join([f"AWS4-HMAC-SHA256-{kind}", time, "/".join(scope), self.last, *hashes])
        secret = f"AWS4{self.key.secret_key}".encode()
        for step in [*scope, text]:
            secret = hmac.digest(secret, step.encode(), "sha256")
        self.last = secret.hex()
        return self.last

    def send(self, body=b""):
        return requests.request(self.request.method, self.request.url, headers=self.headers, data=body, timeout=120)
