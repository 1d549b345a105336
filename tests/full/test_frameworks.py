"""LangChain and LiteLLM, unchanged, against a pair with the tiny model."""

import os

import pytest

from harness.workers import started

# Both read these when they are imported, and would otherwise go to the internet.
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
os.environ["LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS"] = "True"
os.environ["LITELLM_LOCAL_AUTOROUTER_PRESETS"] = "True"
os.environ["LITELLM_LOCAL_BLOG_POSTS"] = "True"
os.environ["LANGSMITH_TRACING"] = os.environ["LANGCHAIN_TRACING_V2"] = "false"

import litellm
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI

litellm.telemetry = False

TOO_LONG = "page " * 3000


@pytest.fixture(scope="module")
def base_url():
    with started("up", "--served-model-name", "tiny") as pair:
        yield f"{pair.url}/v1"


def test_langchain_chats_and_raises_its_own_error_for_a_prompt_that_is_too_long(base_url):
    model = ChatOpenAI(model="tiny", base_url=base_url, api_key="none", max_tokens=4, temperature=0)
    answer = model.invoke("What is a page?")
    assert model.invoke(["What is a page?", answer, "And a pool?"]).content
    with pytest.raises(ContextOverflowError):
        model.invoke(TOO_LONG)
    with pytest.raises(ContextOverflowError):
        list(model.stream(TOO_LONG))


def test_litellm_chats_and_raises_its_own_error_for_a_prompt_that_is_too_long(base_url):
    options = {"model": "openai/tiny", "api_base": base_url, "api_key": "none", "max_tokens": 4}
    messages = [{"role": "user", "content": "What is a page?"}]
    answer = litellm.completion(messages=messages, **options).choices[0].message
    messages += [answer.model_dump(), {"role": "user", "content": "And a pool?"}]
    assert litellm.completion(messages=messages, **options).usage.completion_tokens > 0
    for stream in [False, True]:
        with pytest.raises(litellm.ContextWindowExceededError):
            litellm.completion(
                messages=[{"role": "user", "content": TOO_LONG}], stream=stream, **options
            )
