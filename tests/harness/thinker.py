"""A tiny model that reasons."""

import json
import shutil

from harness.paths import TINY

THINKING = """
{%- for m in messages -%}
  {{- '<|im_start|>' + m.role + '\n' -}}
  {%- if m.reasoning_content %}{{ '<think>' + m.reasoning_content + '</think>' }}{% endif -%}
  {{- m.content + '<|im_end|>\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- '<|im_start|>assistant\n<think>' + ('</think>' if enable_thinking is false else '') -}}
{%- endif -%}
"""

# The model soon closes its reasoning, and then has to give this answer.
THOUGHT = {"logit_bias": {"1023": 9}, "guided_choice": ["Yes."]}


def make_thinker(folder):
    """The tiny model with a template that opens reasoning, and with a token that closes it."""
    shutil.copytree(TINY, folder)
    (folder / "chat_template.jinja").write_text(THINKING)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    # The last merge gives up its token, so that the model has a logit for the new one.
    vocab = tokenizer["model"]["vocab"]
    del vocab["".join(tokenizer["model"]["merges"].pop())]
    vocab["</think>"] = len(vocab)
    added = {"id": vocab["</think>"], "content": "</think>"}
    tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | added)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder
