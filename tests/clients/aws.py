"""`call` makes requests with botocore. `sign KEY REQUESTS` prints the signature that botocore expects on each."""

import json
import os
import re
import sys
import urllib.request

import botocore.session
from botocore.auth import S3SigV4Auth, SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials


def client(service, party):
    keys = {"aws_access_key_id": "AKID", "aws_secret_access_key": os.environ["KEY"]}
    return botocore.session.get_session().create_client(service, "eu-west-1", endpoint_url=os.environ[party], **keys)


def call():
    record, s3 = urllib.request.urlopen("http://cloister/vault/record").read(), client("s3", "INSURER")
    s3.put_object(Bucket="claims", Key="a b/é+~.txt", Body=record, Metadata={"note": "two  spaces"})
    s3.list_objects_v2(Bucket="claims", Prefix="a b/é+", MaxKeys=1)
    client("lambda", "ANALYTICS").invoke(FunctionName="file:live", Qualifier="$LATEST", Payload=record)


def sign(key, requests):
    for method, url, headers, body in json.loads(requests):
        headers = dict(headers)
        service, names = re.search(r"/(\w+)/aws4_request, SignedHeaders=([^,]+)", headers["authorization"]).groups()
        request = AWSRequest(method, url, {name: headers[name] for name in names.split(";")}, bytes.fromhex(body))
        request.context["timestamp"] = headers["x-amz-date"]
        signer = (S3SigV4Auth if service == "s3" else SigV4Auth)(Credentials("AKID", key), service, "eu-west-1")
        print(signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request))


{"call": call, "sign": sign}[sys.argv[1]](*sys.argv[2:])
