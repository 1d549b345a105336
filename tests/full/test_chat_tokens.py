"""The tokens of chats and of long texts, against those of transformers."""

import json
import random
import shutil

import pytest
from transformers import PreTrainedTokenizerFast

from harness.calls import post_json
from harness.paths import DATA, ROOT, TINY
from harness.workers import started

MARKERS = ["<think>", "</think>", "<b>"]
WORDS = ["the", "ferry", "é", "😀", "12", "'s", "<", "|>", " ", " ", "  ", "\n", "\n\n", "\t"]

# In Gemma 3's manner, it walks the parts of a message.
TEMPLATE = """
{{- bos_token ~ tools | tojson ~ note -}}
{%- for m in messages -%}
  {{- ' ' + m.role + '\n' -}}
  {%- if m.content is string -%}
    {{- m.content | trim -}}
  {%- else -%}
    {%- for part in m.content %}{{ part.text | trim }}{% endfor -%}
  {%- endif -%}
  {{- eos_token + '\n' -}}
{%- endfor -%}
{%- if add_generation_prompt %}assistant <think></think>{% endif -%}
"""

# The folder of each tokenizer, and the sections in which its tokenizer.json is changed.
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
TOKENIZERS = {
    "tiny": (TINY, {}),
    "byte_level": (DATA / "tokenizers/byte_level", {}),
    "sentencepiece": (DATA / "tokenizers/sentencepiece", {}),
    "metaspace": (
        DATA / "tokenizers/sentencepiece",
        {"normalizer": None, "pre_tokenizer": METASPACE},
    ),
}


@pytest.fixture(scope="module", params=TOKENIZERS)
def both(request, tmp_path_factory):
    """transformers' tokenizer, and a client and the URL of a worker that has the same files."""
    source, sections = TOKENIZERS[request.param]
    folder = tmp_path_factory.mktemp(request.param)
    shutil.copytree(TINY, folder, dirs_exist_ok=True)
    shutil.copy(source / "tokenizer_config.json", folder)
    file = json.loads((source / "tokenizer.json").read_text()) | sections
    (folder / "tokenizer.json").write_text(json.dumps(file))
    reference = PreTrainedTokenizerFast.from_pretrained(folder)
    reference.add_tokens(MARKERS)
    reference.chat_template = TEMPLATE
    reference.save_pretrained(folder)
    with started("up", model=folder) as pair, pair.client() as client:
        yield reference, client, pair.url


def random_chat(rng, specials):
    def text(role="user"):
        # An answer's markers keep their ids, where transformers would make them text.
        pieces = WORDS + specials + (["<b>"] if role == "assistant" else MARKERS)
        return "".join(rng.choices(pieces, k=rng.randrange(8)))

    def content(role):
        if rng.random() < 0.5:
            return text(role)
        return [{"type": "text", "text": text(role)} for _ in range(rng.randrange(1, 4))]

    roles = rng.choices(["system", "user", "assistant", "tool"], k=rng.randrange(1, 5))
    messages = [{"role": role, "content": content(role)} for role in roles]
    tools = [{"type": "function", "function": {"name": "f", "description": text()}}]
    return messages, {"tools": tools, "note": text()}


@pytest.mark.parametrize("parse", [False, True])
def test_random_chats_get_the_tokens_of_transformers(both, parse):
    reference, _, url = both
    specials = [token.content for token in reference.added_tokens_decoder.values() if token.special]
    rng = random.Random(1)
    for _ in range(300):
        messages, variables = random_chat(rng, specials)
        expected = reference.apply_chat_template(
            messages, add_generation_prompt=True, sanitize_control_tokens=not parse, **variables
        )["input_ids"]
        body = {"messages": messages, "chat_template_kwargs": variables}
        assert (
            post_json(f"{url}/tokenize", **body, parse_control_tokens=parse)["tokens"] == expected
        ), body


def test_long_words_get_the_tokens_of_transformers(both):
    reference, client, _ = both
    prose = (ROOT / "tools/tiny_model_text.txt").read_text()
    rng = random.Random(2)
    texts = [prose, "".join(filter(str.isalpha, prose))]
    texts += ["".join(rng.choices(alphabet, k=3000)) for alphabet in (WORDS, "the", "e ", "é😀an")]
    for text in texts:
        assert list(client.tokenize(text)) == reference.encode(text)
