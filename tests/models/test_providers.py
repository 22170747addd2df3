"""Each provider's address, key, headers and routes. Every request goes to the stand-in."""

import datetime as dt
import itertools
import json
import re
import sys
import time
import typing
from pathlib import Path

import pytest
from model_server import Error, Reply

from tablevault import ArgumentError, ExecutionError, embed, llm
from tablevault.models.openai_protocol import has_only_responses
from tablevault.models.prices import Pricing, Usage
from tablevault.models.services import EXAMPLE_MODEL, SERVICES, Address

ROOT = Path(__file__).parents[2]
KEY = "made-up-key-0123456789"


@pytest.mark.parametrize(
    ("model", "host", "variable"),
    [
        ("gemini/gemini-2.5-flash", "generativelanguage.googleapis.com", "GEMINI_API_KEY"),
        ("openrouter/openai/gpt-5.4-mini", "openrouter.ai", "OPENROUTER_API_KEY"),
        ("groq/llama-3.3-70b-versatile", "api.groq.com", "GROQ_API_KEY"),
        ("mistral/mistral-large", "api.mistral.ai", "MISTRAL_API_KEY"),
        ("deepseek/deepseek-chat", "api.deepseek.com", "DEEPSEEK_API_KEY"),
        ("together/Qwen/Qwen3.5-9B", "api.together.xyz", "TOGETHER_API_KEY"),
        ("xai/grok-4.3", "api.x.ai", "XAI_API_KEY"),
    ],
)
def test_a_provider_has_its_address_key_and_prices(lab, monkeypatch, model, host, variable):
    provider, _, name = model.partition("/")
    address = Address.of(provider, None, None)
    assert (address.url.split("/")[2], address.key_variable) == (host, variable)
    monkeypatch.setenv(variable, KEY)
    lab.docs(1)
    process = lab.build(model=model, max_cost=1)
    (request,) = lab.server.requests
    assert request.body["model"] == name and KEY not in str(request.headers)
    assert process.cost == Pricing(provider, name, address.url, None).cost(Usage(*lab.server.billed[0])) > 0


@pytest.mark.parametrize(
    ("host", "url"),
    [
        ("", "http://127.0.0.1:11434/v1"),
        ("0.0.0.0", "http://127.0.0.1:11434/v1"),
        (":8000", "http://127.0.0.1:8000/v1"),
        ("box:8000", "http://box:8000/v1"),
        ("https://box.example/", "https://box.example/v1"),
    ],
)
def test_ollama_host_is_read_as_ollama_reads_it(monkeypatch, host, url):
    monkeypatch.setenv("OLLAMA_HOST", host)
    assert Address.of("ollama", None, None).url == url


def test_ollama_is_free_and_gets_the_limit_that_it_knows(lab):
    lab.docs(1)
    process = lab.build(model="ollama/smol", max_cost=0.01, parameters={"max_completion_tokens": 9})
    body = lab.server.requests[0].body
    assert (process.cost, body["max_tokens"], "max_completion_tokens" in body) == (0, 9, False)


def test_azures_routes_work_and_share_their_answers(lab, monkeypatch):
    root = lab.server.url.removesuffix("/v1")
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", f"{root}/")
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", KEY)
    fields = {"model": "azure/mine", "base_url": None}
    lab.docs(1)
    lab.build(**fields)
    monkeypatch.setenv("OPENAI_API_VERSION", "2024-10-21")
    lab.docs(2)
    assert lab.build(**fields).reused == 1
    portal = f"{root}/openai/deployments/mine/chat/completions?api-version=2025-01-01-preview"
    lab.docs(1)
    lab.build(model="azure/mine", base_url=portal, api_key_env="AZURE_OPENAI_API_KEY")
    lab.tv.build("v", rows="docs", columns={"v": embed("<<docs.text[self.key]>>", model="azure/small")})
    assert [request.path for request in lab.server.requests] == [
        "/openai/v1/chat/completions",
        "/openai/deployments/mine/chat/completions?api-version=2024-10-21",
        portal.removeprefix(root),
        "/openai/deployments/small/embeddings?api-version=2024-10-21",
    ]
    first, *others = (request.headers for request in lab.server.requests)
    assert (first["authorization"], {each["api-key"] for each in others}) == (f"Bearer {KEY}", {KEY})


def test_azures_key_goes_unasked_only_to_azure():
    urls = ("https://a.openai.azure.com", "http://a.openai.azure.com", "https://openai.azure.com.example")
    assert [Address.of("azure", url, None).key_variable for url in urls] == [
        "AZURE_OPENAI_API_KEY",
        None,
        None,
    ]


@pytest.mark.parametrize("version", ["", "2024-10-21"])
def test_an_azure_token_that_expires_is_fetched_again(lab, monkeypatch, version):
    identity = pytest.importorskip("azure.identity")
    from azure.core.credentials import AccessToken

    numbers = itertools.count()

    class ShortLived:
        def get_token(self, *scopes, **options):
            return AccessToken(f"token-{next(numbers)}", int(time.time()))

    monkeypatch.setattr(identity, "DefaultAzureCredential", ShortLived)
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", lab.server.url.removesuffix("/v1"))
    monkeypatch.setenv("OPENAI_API_VERSION", version)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: Bearer for-openai")
    lab.docs(2)
    lab.build(model="azure/mine", base_url=None, nthreads=1)
    first, second = (request.headers["authorization"] for request in lab.server.requests)
    assert first != second and first.startswith("Bearer token-")

    def refuse(self, *scopes, **options):
        raise identity.CredentialUnavailableError("Nobody is signed in.")

    ShortLived.get_token = refuse
    with pytest.raises(ExecutionError, match="cannot sign in to Azure OpenAI: Nobody"):
        lab.build(model="azure/other", base_url=None, on_error="continue")


def test_bedrock_signs_with_credentials_that_are_fetched_again(lab, monkeypatch, tmp_path):
    pytest.importorskip("boto3")
    expiry = (dt.datetime.now(dt.UTC) + dt.timedelta(minutes=8)).isoformat()  # botocore renews within ten
    made = {"Version": 1, "AccessKeyId": "MADEUP$$", "SecretAccessKey": "made-up", "Expiration": expiry}
    (tmp_path / "fetch.sh").write_text(f"cat <<END\n{json.dumps(made)}\nEND\n")
    (tmp_path / "config").write_text(f"[default]\ncredential_process = sh {tmp_path}/fetch.sh\n")
    settings = {
        "AWS_CONFIG_FILE": tmp_path / "config",
        "AWS_SHARED_CREDENTIALS_FILE": tmp_path / "none",
        "AWS_REGION": "eu-west-1",
        "ANTHROPIC_BEDROCK_BASE_URL": lab.server.url.removesuffix("/v1"),
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
    model = "global.anthropic.claude-haiku-4-5-20251001-v1:0"
    lab.docs(2)
    process = lab.build(model=f"bedrock/{model}", base_url=None, nthreads=1, choices=["a", "b"])
    first, second = (
        re.search(r"Credential=(\w+)/\d+/eu-west-1/bedrock/", request.headers["authorization"])[1]
        for request in lab.server.requests
    )
    assert first != second and lab.server.requests[0].path == f"/model/{model}/invoke"
    assert lab.answers() == ["a", "a"]
    assert process.cost == pytest.approx(sum((given + 5 * made) / 1e6 for given, made in lab.server.billed))
    lab.build(model=f"bedrock/{model}", base_url=settings["ANTHROPIC_BEDROCK_BASE_URL"])
    assert "MADEUP" not in str(lab.server.requests[-1].headers)


@pytest.fixture
def vertex(lab, monkeypatch):
    auth = pytest.importorskip("google.auth")
    monkeypatch.setenv("ANTHROPIC_VERTEX_BASE_URL", lab.server.url)
    monkeypatch.setenv("ANTHROPIC_VERTEX_PROJECT_ID", "mine")
    monkeypatch.setenv("CLOUD_ML_REGION", "global")
    lab.fields |= {"model": "vertex/claude-haiku-4-5@20251001", "base_url": None, "nthreads": 1}
    lab.docs(2)
    return auth


def test_a_vertex_token_that_expires_is_fetched_again(lab, vertex, monkeypatch):
    from google.auth.credentials import Credentials

    numbers = itertools.count()

    class ShortLived(Credentials):
        def refresh(self, request):
            self.token, self.expiry = f"token-{next(numbers)}", dt.datetime(2000, 1, 1)

    monkeypatch.setattr(vertex, "default", lambda **options: (ShortLived(), "mine"))
    assert lab.build().cost > 0
    first, second = lab.server.requests
    assert first.headers["authorization"] != second.headers["authorization"]
    assert first.path.startswith("/v1/projects/mine/locations/global/publishers/anthropic/models/claude")


def test_missing_credentials_settings_and_extras_are_named(lab, vertex, monkeypatch):
    def absent(**options):
        raise vertex.exceptions.DefaultCredentialsError("They were not found.")

    monkeypatch.setattr(vertex, "default", absent)
    with pytest.raises(ExecutionError, match="cannot sign in to Vertex AI: They were not found"):
        lab.build(on_error="continue")
    monkeypatch.delenv("CLOUD_ML_REGION")
    with pytest.raises(ExecutionError, match="CLOUD_ML_REGION"):
        lab.build()
    monkeypatch.setitem(sys.modules, "google.auth", None)
    with pytest.raises(ExecutionError, match=re.escape('pip install ".[vertex]"')):
        lab.build()
    with pytest.raises(ExecutionError, match="set AZURE_OPENAI_ENDPOINT"):
        lab.build(model="azure/mine")
    assert not lab.server.requests


def test_the_sdks_custom_headers_go_only_where_its_key_does(both, provider, monkeypatch):
    prefix = provider.upper()
    monkeypatch.setenv(f"{prefix}_CUSTOM_HEADERS", "X-Gateway: for-my-gateway")
    monkeypatch.setenv(f"{prefix}_API_KEY", KEY)
    monkeypatch.setenv("OTHER_KEY", "another")
    both.docs(1)
    both.build()
    both.build(api_key_env="OTHER_KEY", force_execute=True)
    both.build(model="groq/any", api_key_env=f"{prefix}_API_KEY")
    both.build(api_key_env=f"{prefix}_API_KEY", force_execute=True)
    monkeypatch.setenv(f"{prefix}_BASE_URL", both.server.url)
    both.build(base_url=None, force_execute=True)
    assert ["x-gateway" in each.headers for each in both.server.requests] == [False, False, False, True, True]


def test_headers_come_from_the_environment_and_are_never_stored(both, monkeypatch):
    headers = {"headers_env": {"X-Team": "TEAM", "Authorization": "TOKEN"}}
    monkeypatch.setenv("TOKEN", f"Bearer {KEY}")
    both.docs(1)
    with pytest.raises(ExecutionError, match="header X-Team: set the environment variable TEAM"):
        both.build(**headers)
    monkeypatch.setenv("TEAM", "the-blue-team")
    both.server.answer = lambda request: Error(400, f"Neither the-blue-team nor {KEY} is known.")
    both.build(**headers, on_error="continue")
    sent = both.server.requests[0].headers
    assert (sent["x-team"], sent["authorization"]) == ("the-blue-team", f"Bearer {KEY}")
    assert not re.search(f"blue|{KEY}", str(both.ledger().to_dict("list")))
    both.server.answer = lambda request: None
    both.build(**headers)
    assert both.build().computed == 0
    with pytest.raises(ArgumentError, match="never the key") as caught:
        llm("Hi", model="openai/x", headers_env={"Authorization": f"Bearer {KEY}"})
    assert KEY not in str(caught.value)


def test_the_models_that_have_only_responses_are_those_of_the_sdk():
    from openai.types.shared import ChatModel, ResponsesModel

    only = typing.get_args(typing.get_args(ResponsesModel)[-1])
    assert len(only) > 10 and all(map(has_only_responses, only))
    assert not any(
        has_only_responses(name) for name in typing.get_args(ChatModel) if not re.search("codex|pro", name)
    )


@pytest.mark.parametrize("provider_batch", [False, True])
def test_a_model_with_only_responses_is_asked_there(lab, monkeypatch, provider_batch):
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", lab.server.url.removesuffix("/v1"))
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", KEY)
    lab.docs(1)
    fields = {"system": "Sort.", "choices": ["a", "b"], "provider_batch": provider_batch}
    process = lab.build(model="azure/gpt-5.5-pro", base_url=None, **fields)
    ((given, made),), (request,) = lab.server.billed, lab.server.requests
    assert (request.is_responses, request.system, request.body["store"]) == (True, "Sort.", False)
    assert lab.answers() == ["a"]
    assert process.cost == pytest.approx((30 * given + 180 * made) / 1e6 / (2 if provider_batch else 1))


def test_responses_that_are_cut_off_or_refused_fail_their_rows(lab):
    lab.docs(["length", "refusal", "stop"])
    lab.server.answer = lambda request: Reply("Words", finish=request.prompt)
    lab.build(api="responses", parameters={"max_output_tokens": 5}, on_error="continue", nthreads=1)
    cut, refused = lab.ledger()["error"][:2]
    assert lab.answers() == [None, None, "Words"]
    assert "at 5 tokens; raise max_output_tokens" in cut and "refused" in refused


def test_the_manual_examples_and_help_name_one_current_priced_model():
    from openai.types.shared import chat_model

    paths = [ROOT / "README.md", *(ROOT / "docs").glob("*.md"), *(ROOT / "src").rglob("*.py")]
    paths += [path for suffix in ("py", "yaml", "md") for path in (ROOT / "examples").rglob(f"*.{suffix}")]
    named = {name for path in paths for name in re.findall(r"openai/gpt[\w.-]*\w", path.read_text("utf-8"))}
    assert named == {EXAMPLE_MODEL}
    name = EXAMPLE_MODEL.removeprefix("openai/")
    listed, _, deprecated = Path(chat_model.__file__).read_text("utf-8").partition("Deprecated")
    assert f'"{name}"' in listed and f'"{name}"' not in deprecated
    assert Pricing("openai", name, SERVICES["openai"].url, None).cost(Usage(1, 1)) > 0
