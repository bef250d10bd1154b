"""Importing this caches boto3's lists of services and endpoints, which each session would otherwise read from disk."""

import functools

import boto3
from botocore import loaders

_read = loaders.JSONFileLoader().load_file
_read_once = functools.cache(_read)
_list_services = functools.partial(loaders.Loader.list_available_services, loaders.create_loader())

# A service's own description cannot be shared: clients change it in place, and moto needs the original.
loaders.JSONFileLoader.load_file = lambda _, path: (_read if "service-2" in path else _read_once)(path)
loaders.Loader.list_available_services = staticmethod(functools.cache(_list_services))
boto3.Session("none", "none", region_name="us-east-1").client("s3", endpoint_url="http://127.0.0.1:9")
