"""Real checkpoints, served by two processes, against transformers in float32."""

import functools
import json
import random

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from harness.calls import command_json, user
from harness.hub_models import GPT2, SMOLLM2, pull
from harness.paths import ROOT
from harness.workers import started

PHI = "microsoft/phi-1_5"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
GRANITE_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"
LARGE_MODELS = [PHI, SMOLLM3, GRANITE_MOE]
MODELS = [SMOLLM2, GPT2, *LARGE_MODELS]
NUM_NEW_TOKENS = 64

PROMPTS = [
    "A",
    "The capital of Australia is",
    "Once upon a time, in a village under a glacier,",
    "def fibonacci(n):\n    ",
    "SELECT name, count(*) FROM orders",
    "1, 1, 2, 3, 5, 8, 13,",
    "Dear committee,\n\nI am writing to",
    "Q: Why is the sky blue?\nA:",
    "La mer était calme ce matin-là, et",
    "Der Zug nach Hamburg fährt um",
    "東京は日本の",
    "To bake bread you need flour, water, salt and",
    "#include <stdio.h>\n\nint main(void) {",
    "The three laws of thermodynamics are",
    '{"name": "harbour", "depth_m": 12.5, "ships": [',
    "Roses are red 🌹, violets are",
    "In 1969, the crew of Apollo 11",
    "The difference between a process and a thread is",
    "The ferry leaves at noon. " * 30 + "The ferry",
    " ".join(f"Item {i} costs {i * 7 % 23} coins." for i in range(70)) + " Item 70",
]

# For each way to run: its flags, and the gap between transformers' two likeliest logits below which
# its rounding may swap them.
SETTINGS = {
    "f32": (["--kv-dtype", "f32"], 2e-3),
    "f16": (["--activations", "f32"], 5e-2),
    "default": ([], 1e-1),
}


@functools.cache
def reference(folder, prompts):
    """For each prompt: its ids, transformers' greedy tokens, and the logits behind each."""
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    results = []
    for prompt in prompts:
        ids = tokenizer(prompt).input_ids
        tokens, logits, cache = [], [], None
        while len(tokens) < NUM_NEW_TOKENS:
            with torch.no_grad():
                # SmolLM3's config turns the cache off.
                output = model(
                    torch.tensor([tokens[-1:] or ids]), past_key_values=cache, use_cache=True
                )
            cache = output.past_key_values
            logits.append(output.logits[0, -1].clone())
            tokens.append(int(logits[-1].argmax()))
        results.append((ids, tokens, logits))
    return results


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("model", MODELS)
def test_greedy_tokens_are_those_of_transformers(model, setting):
    worker_flags, near_tie = SETTINGS[setting]
    prompts = tuple(PROMPTS[3::15] if model in LARGE_MODELS else PROMPTS)
    expected = reference(pull(model), prompts)
    flags = ["--prompt-file", "-", "--temperature", 0, "--max-tokens", NUM_NEW_TOKENS]
    gaps = []
    with started("up", *worker_flags, model=model, threads=None) as pair:
        for prompt, (ids, tokens, logits) in zip(prompts, expected, strict=True):
            reply = command_json(
                pair.grpc, "generate", *flags, "--ignore-eos", stdin=prompt, timeout=300
            )
            assert reply["usage"]["prompt_tokens"] == len(ids)
            assert reply["usage"]["remote_tokens"] == len(ids) - 1
            ours = reply["choices"][0]["token_ids"]
            for theirs, token, row in zip(tokens, ours, logits, strict=True):
                if token != theirs:
                    gaps.append(float(row[theirs] - row[token]))
                    break
    print(f"{len(prompts) - len(gaps)} of {len(prompts)} equal; gaps at the exceptions: {gaps}")
    assert all(gap < near_tie for gap in gaps)


@pytest.mark.parametrize("model", MODELS)
def test_token_ids_are_those_of_transformers(model):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(pull(model))
    pieces = [*" \t\n\r'.,1９aZéñ海🌊\u0301\u00a0\u180e", "  ", "'ll", "<|endoftext|>", "123"]
    noise = "".join(random.Random(1).choices(pieces, k=50_000))
    documents = [path.read_text() for path in sorted(ROOT.glob("docs/*.md"))]
    with started("up", model=model, threads=None) as pair:
        for text in [*PROMPTS, *documents, noise]:
            ids = command_json(pair.grpc, "tokenize", "--prompt-file", "-", stdin=text)["token_ids"]
            assert ids == tokenizer(text).input_ids


def test_a_chat_is_rendered_as_transformers_renders_it():
    tokenizer = PreTrainedTokenizerFast.from_pretrained(pull(SMOLLM2))
    question = {"role": "user", "content": "Is 3 < 4?\n"}
    system = {"role": "system", "content": " Be brief. "}
    with started("up", model=SMOLLM2, threads=None) as pair:
        for messages, flags in [
            ([question], ["--chat"]),
            ([system, question], ["--system", system["content"]]),
        ]:
            expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
            reply = command_json(pair.grpc, "tokenize", "--prompt", question["content"], *flags)
            assert reply["token_ids"] == expected["input_ids"]


@pytest.mark.parametrize(("model", "reasons"), [(GRANITE_MOE, False), (SMOLLM3, True)])
def test_a_model_with_tools_of_its_own_finishes_a_tool_loop(model, reasons):
    function = {
        "name": "get_door_code",
        "description": "Returns the door code of a building.",
        "parameters": {"type": "object", "properties": {"building": {"type": "string"}}},
    }
    request = {"tools": [{"type": "function", "function": function}], "temperature": 0}
    messages = user("What is the door code of the library?")
    with started("up", model=model, threads=None) as pair:
        client = openai.OpenAI(base_url=pair.url + "/v1", api_key="none", max_retries=0)

        def ask():
            reply = client.chat.completions.create(
                model=model, messages=messages, max_tokens=400, **request
            )
            print(reply.choices[0].message)
            return reply.choices[0].message

        first = ask()
        (call,) = first.tool_calls
        assert call.function.name == "get_door_code"
        assert "library" in json.loads(call.function.arguments)["building"].lower()
        assert bool(getattr(first, "reasoning", None)) == reasons
        messages += [first, {"role": "tool", "tool_call_id": call.id, "content": "7294"}]
        assert "7294" in ask().content
