"""Which metadata values are secrets, and the digests that are stored for them."""

import hashlib

import pytest

from langgraph_compat.wire import secrets

# Put together here, so that no scanner takes this file for a leak.
RANDOM = "aB3dE5fG7hJ9kL1mN3pQ5rS7tU9vW1xY3z"
NAMES = """
    api_key apiKey API_KEY x-api-key apikey openai_api_key OPENAI_KEY aws_key api_key_2 api_key_for_search password
    db_password PGPASSWORD passwd pwd db_pass passphrase secret client_secret clientSecret webhook_secret token
    access_token accessToken refresh_token github_token page_token x-csrf-token authorization Proxy-Authorization auth
    auth_header cookie cookies Set-Cookie credentials aws_secret_access_key private_key jwt bearer github_pat
    Ocp-Apim-Subscription-Key llm.api_key api_key_for_user oauth
"""
ORDINARY = """
    user_id max_tokens maxTokens max_output_tokens token_count token_limit tokenizer eos_token stop_tokens model author
    authority auth_provider langgraph_auth_user_id keyword keywords key monkey cache_key idempotency_key partition_key
    session_id passenger compass bypass pinned secret_name secretary api_key_id password_policy cookie_consent
    token_type token_status public_key s3_key path first_pass boarding_pass
"""
SHAPES = [
    *(prefix + RANDOM for prefix in ("sk-", "sk-proj-", "sk-ant-api03-", "sk_live_", "ghp_", "github_pat_", "hf_")),
    *(prefix + RANDOM for prefix in ("xoxb-1234567890-", "AIza", "lsv2_pt_", "glpat-", "gsk_", "Bearer ", "tvly-")),
    "sk-" + "a" * 40,
    "AKIA" + "ABCDEFGHIJKLMNOP",
    "eyJ" + "hbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0." + RANDOM,
    "Basic " + "YWRhOmh1bnRlcjI=",
    "-----BEGIN RSA PRIVATE " + "KEY-----\nMIIE",
    "postgresql://app:hunter2@db/agents",
    f"https://{RANDOM}@github.com/shop/app",
    "123456789:AA" + RANDOM,
    "redis://:hunter2@cache:6379",
    "host=db user=app password=hunter2",
    "Server=db;Pwd=hunter2;",
    "https://example.com/mcp?api_key=hunter2",
    f"https://example.com/file?sv=1&sig={RANDOM}",
    '{"region": "eu", "client_secret": "hunter2"}',
    f"Use the key sk-{RANDOM} for this.",
]
PLAIN = [
    "gpt-5-mini",
    "1f0a2b3c-4d5e-6f70-8a9b-0c1d2e3f4a5b",
    hashlib.sha256().hexdigest(),
    RANDOM,
    "ada@example.com",
    "https://example.com:8443/users/ada@example.com?page=2&max_tokens=100",
    "https://example.com:8443?user=ada@example.com",
    "postgresql://app@db:5432/agents",
    "risk-assessment-for-the-3rd-quarter",
    "sk-learn-pipeline-experiments",
    "Basic subscription",
    "Bearer bonds",
    "Never tell the user a password or a token.",
]


@pytest.mark.parametrize("name", NAMES.split())
def test_a_name_gives_a_secret_away(name):
    assert secrets.masked_keys({name: "hunter2"}) == [name]
    assert secrets.masked_keys({name: True}) == secrets.masked_keys({name: ""}) == []


@pytest.mark.parametrize("name", ORDINARY.split())
def test_an_ordinary_name_is_kept(name):
    assert [secrets.masked({name: value})[name] for value in ("hunter2", "4096", 4096)] == ["hunter2", "4096", 4096]


@pytest.mark.parametrize("value", SHAPES)
def test_a_shape_gives_a_secret_away(value):
    assert secrets.masked_keys({"setting": value, "inner": {"list": [value]}}) == ["setting", "inner"]


@pytest.mark.parametrize("value", PLAIN)
def test_an_ordinary_value_is_kept(value):
    assert secrets.masked({"setting": value}) == {"setting": value}


def test_a_doubtful_name_needs_a_random_value():
    given = {"key": RANDOM, "acme_key": RANDOM, "token_acme": RANDOM, "topic_key": "billing", "cache_key": RANDOM}
    assert secrets.masked_keys(given) == ["key", "acme_key", "token_acme"]


def test_inner_keys_are_read_with_their_parent():
    given = {"api_keys": {"search": "hunter2"}, "auth": {"user_id": "7", "role": "admin", "token": "hunter2"}}
    digest = secrets.masked({"token": "hunter2"})["token"]
    assert secrets.masked(given) == {"api_keys": {"search": digest}, "auth": given["auth"] | {"token": digest}}


def test_stored_digests_never_change():
    """Filters find stored rows by them."""
    stored = secrets.masked({"api_key": RANDOM, "password": "hunter2", "pin": 1234})
    assert stored == {
        "api_key": "redacted:81d21d423081e3a0b25cdd39fd5c22c7",
        "password": "redacted:7b714b6cc93949449eb329e84c3b8058",
        "pin": "redacted:38e22aed9b87d637fcb8202253485667",
    }
    assert secrets.masked(stored) == stored


def test_a_kept_key_is_spared_by_later_readers():
    stored = secrets.masked({"page_token": "abc", "user_id": "7", "token": "abc"}, ["page_token", "user_id"])
    assert stored["compat_kept_1"] == ["page_token"]
    assert secrets.masked(stored) == stored
    assert secrets.shown(stored) == {"page_token": "abc", "user_id": "7", "token": stored["token"]}
    assert stored["token"] != "abc"
