"""Every boto3 session would read S3's description from disk again, which was a tenth of the fault tests' time."""

import functools

import boto3
from botocore import loaders

loaders.JSONFileLoader.load_file = staticmethod(functools.cache(loaders.JSONFileLoader().load_file))
_loader = loaders.create_loader()
loaders.Loader.list_available_services = staticmethod(
    functools.cache(functools.partial(loaders.Loader.list_available_services, _loader))
)
boto3.Session("none", "none", region_name="us-east-1").client("s3", endpoint_url="http://127.0.0.1:9")
