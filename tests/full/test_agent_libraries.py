"""Six client libraries, unchanged, run a tool loop and extract an object through a real pair.

KVRELAY_TEST_AGENT_MODEL names another model to try in place of SmolLM2-1.7B-Instruct.
"""

import asyncio
import functools
import json
import os

import pytest

from harness.calls import user
from harness.hub_models import SMOLLM2_LARGE, pull
from harness.workers import started

# The libraries read these when they are imported, and would otherwise go to the internet.
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
os.environ["LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS"] = "True"
os.environ["LITELLM_LOCAL_AUTOROUTER_PRESETS"] = "True"
os.environ["LITELLM_LOCAL_BLOG_POSTS"] = "True"
os.environ["LITELLM_LOCAL_POLICY_TEMPLATES"] = "True"
os.environ["LANGSMITH_TRACING"] = os.environ["LANGCHAIN_TRACING_V2"] = "false"
os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = os.environ["OTEL_SDK_DISABLED"] = "true"
os.environ["PYDANTIC_AI_NO_VERSION_CHECK"] = os.environ["PYDANTIC_AI_NO_BANNER"] = "1"

import agents
import anthropic
import litellm
import openai
import pydantic
import pydantic_ai
from langchain_core.tools import tool as langchain_tool
from langchain_openai import ChatOpenAI
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

litellm.telemetry = False

MODEL = "local"
MAX_TOKENS = 80
SETTINGS = {"temperature": 0, "max_tokens": MAX_TOKENS}
RESPONSE_SETTINGS = {"model": MODEL, "temperature": 0, "max_output_tokens": MAX_TOKENS}

QUESTION = "What is the door code of the library?"
CODE = "7294"  # Only the tool knows it.
FUNCTION = {
    "name": "get_door_code",
    "description": "Returns the door code of a building.",
    "parameters": {
        "type": "object",
        "properties": {"building": {"type": "string"}},
        "required": ["building"],
    },
}
CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]


class Person(pydantic.BaseModel):
    name: str
    age: int


SENTENCE = "Extract the person's name and age: Maria is 31 years old."
MARIA = Person(name="Maria", age=31)


@pytest.fixture(scope="module")
def pair():
    model = pull(os.environ.get("KVRELAY_TEST_AGENT_MODEL", SMOLLM2_LARGE))
    flags = ("--served-model-name", MODEL, "--max-context", 2048)
    with started("up", *flags, model=model, threads=None) as worker:
        yield worker
        assert worker.metric("kv_bytes_received_total") > 0


@pytest.fixture
def address(pair):
    """The options with which OpenAI's clients reach the pair."""
    return {"base_url": f"{pair.url}/v1", "api_key": "none"}


@pytest.fixture
def tool():
    """The tool of QUESTION. The test fails unless the model calls it for the right building."""
    buildings = []

    def get_door_code(building: str) -> str:
        """Returns the door code of a building."""
        buildings.append(building)
        return f"The door code is {CODE}."

    yield get_door_code
    assert buildings and all("library" in each.lower() for each in buildings)


def chat_loop(complete, tool):
    """Runs the loop of the chat completions API, and returns the last answer."""
    messages = user(QUESTION)
    first = complete(messages=messages, tools=CHAT_TOOLS, **SETTINGS).choices[0]
    assert first.finish_reason == "tool_calls", first
    messages.append(first.message)
    for call in first.message.tool_calls:
        result = tool(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return complete(messages=messages, tools=CHAT_TOOLS, **SETTINGS).choices[0].message.content


def test_openai_chat_uses_a_tool(address, tool):
    create = openai.OpenAI(**address).chat.completions.create
    assert CODE in chat_loop(functools.partial(create, model=MODEL), tool)


def test_openai_chat_extracts(address):
    reply = openai.OpenAI(**address).chat.completions.parse(
        model=MODEL, messages=user(SENTENCE), response_format=Person, **SETTINGS
    )
    assert reply.choices[0].message.parsed == MARIA


def test_openai_responses_uses_a_tool_and_continues_a_stored_response(address, tool):
    create = openai.OpenAI(**address).responses.create
    settings = {"tools": [{"type": "function", **FUNCTION}], **RESPONSE_SETTINGS}
    first = create(input=QUESTION, **settings)
    results = [
        {
            "type": "function_call_output",
            "call_id": item.call_id,
            "output": tool(**json.loads(item.arguments)),
        }
        for item in first.output
        if item.type == "function_call"
    ]
    assert results, first
    second = create(input=results, previous_response_id=first.id, **settings)
    assert CODE in second.output_text
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens / 2


def test_openai_responses_extracts(address):
    parse = openai.OpenAI(**address).responses.parse
    assert parse(input=SENTENCE, text_format=Person, **RESPONSE_SETTINGS).output_parsed == MARIA


@pytest.fixture
def anthropic_client(pair):
    return anthropic.Anthropic(base_url=pair.url, api_key="none", open_telemetry=False)


ANTHROPIC_SETTINGS = {"model": MODEL, "max_tokens": MAX_TOKENS, "extra_body": {"temperature": 0}}


def test_anthropic_uses_a_tool(anthropic_client, tool):
    runner = anthropic_client.beta.messages.tool_runner(
        messages=user(QUESTION),
        tools=[anthropic.beta_tool(tool)],
        max_iterations=3,
        **ANTHROPIC_SETTINGS,
    )
    assert CODE in runner.until_done().content[0].text


def test_anthropic_extracts(anthropic_client):
    parse = anthropic_client.messages.parse
    message = parse(messages=user(SENTENCE), output_format=Person, **ANTHROPIC_SETTINGS)
    assert message.parsed_output == MARIA


def test_langchain_uses_a_tool(address, tool):
    wrapped = langchain_tool(tool)
    model = ChatOpenAI(model=MODEL, **address, **SETTINGS).bind_tools([wrapped])
    first = model.invoke(QUESTION)
    assert first.tool_calls, first
    results = [wrapped.invoke(call) for call in first.tool_calls]
    assert CODE in "".join(chunk.content for chunk in model.stream([QUESTION, first, *results]))


def test_langchain_extracts(address):
    model = ChatOpenAI(model=MODEL, **address, **SETTINGS)
    assert model.with_structured_output(Person).invoke(SENTENCE) == MARIA


@pytest.mark.parametrize(("provider", "path"), [("openai", "/v1"), ("anthropic", "")])
def test_litellm_uses_a_tool(pair, tool, provider, path):
    options = {"model": f"{provider}/{MODEL}", "api_base": pair.url + path, "api_key": "none"}
    assert CODE in chat_loop(functools.partial(litellm.completion, **options), tool)


def test_litellm_extracts(address):
    reply = litellm.completion(
        f"openai/{MODEL}", user(SENTENCE), response_format=Person, **address, **SETTINGS
    )
    assert Person.model_validate_json(reply.choices[0].message.content) == MARIA


def run_pydantic_ai(model_class, address, prompt, **options):
    model = model_class(MODEL, provider=OpenAIProvider(**address))
    agent = pydantic_ai.Agent(model, model_settings=SETTINGS, **options)
    limits = pydantic_ai.UsageLimits(request_limit=3)
    return asyncio.run(agent.run(prompt, usage_limits=limits)).output


@pytest.mark.parametrize("model_class", [OpenAIChatModel, OpenAIResponsesModel])
def test_pydantic_ai_uses_a_tool(address, tool, model_class):
    assert CODE in run_pydantic_ai(model_class, address, QUESTION, tools=[tool])


def test_pydantic_ai_extracts(address):
    assert run_pydantic_ai(OpenAIChatModel, address, SENTENCE, output_type=Person) == MARIA


def run_agent(address, prompt, **options):
    """Runs an agent of the Agents SDK over its default API, which is Responses."""
    model = agents.OpenAIResponsesModel(MODEL, openai.AsyncOpenAI(**address))
    settings = agents.ModelSettings(**SETTINGS)
    agent = agents.Agent(name="assistant", model=model, model_settings=settings, **options)
    return asyncio.run(agents.Runner.run(agent, prompt, max_turns=3)).final_output


def test_the_agents_sdk_uses_a_tool(address, tool):
    assert CODE in run_agent(address, QUESTION, tools=[agents.function_tool(tool)])


def test_the_agents_sdk_extracts(address):
    assert run_agent(address, SENTENCE, output_type=Person) == MARIA
