"""Picking files by name."""

import pytest

from elastic_agent.filesync.patterns import Patterns, is_secret
from elastic_agent.protocol.spec import JobSpec

SECRETS = """.env conf/.env.local prod.env .envrc a/b/id_ed25519 tls.key Server.PEM .netrc .aws/config credentials
    gcp-credentials.json client_secret_1.json kaggle.json .streamlit/secrets.toml hf_token.txt wandb_api_key"""
ORDINARY = """tokenizer.json keys.pt special_tokens_map.json added_tokens.json tokens.txt .env.example id_rsa.pub
    env.py environment.yml credentials.py key_metrics.json secret_model.pt bos_token.txt model.keras"""


def test_secrets_are_told_from_ordinary_files():
    assert [name for name in f"{SECRETS} {ORDINARY}".split() if is_secret(name)] == SECRETS.split()


@pytest.mark.parametrize(
    ("patterns", "matched"),
    [
        ("", ""),
        ("data/", "data/a.pt data/b/c.txt b/data/d"),
        ("/data", "data/a.pt data/b/c.txt"),
        ("*.pt !/a.pt", "data/a.pt"),
        ("data/ !a.pt", "data/a.pt data/b/c.txt b/data/d"),
        ("[a-c].* [z-a] [", "a.pt data/a.pt data/b/c.txt"),
        ("data/**/c.txt", "data/b/c.txt"),
    ],
)
def test_a_file_matches_by_itself_or_by_a_parent(patterns, matched):
    files = ["a.pt", "data/a.pt", "data/b/c.txt", "b/data/d", "c/data"]
    assert [file for file in files if Patterns(patterns.split()).matches(file, False)] == matched.split()


@pytest.mark.parametrize(("stored", "paths"), [('"ckpt"', ("ckpt",)), ("null", ())])
def test_a_spec_with_a_single_sync_path_still_opens(stored, paths):
    assert JobSpec.from_json(f'{{"name": "a", "script": "a.py", "sync": {stored}}}').sync_paths == paths
