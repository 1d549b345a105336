#!/usr/bin/env python3
"""Records what transformers renders for the chat templates in tests/data/templates.

Reads features.txt, inputs.json and models/; writes expected_features.json and
expected_chats.json. An output of null means that transformers raised an error.
Needs the packages of tools/requirements-reference.txt.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import jinja2
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer

DATA = Path(__file__).resolve().parent.parent / "tests" / "data" / "templates"
CONTROL_PICTURES = str.maketrans("␤␍␉", "\n\r\t")
TEMPLATE_ERRORS = (jinja2.TemplateError, ArithmeticError, SyntaxError, TypeError, ValueError)


def load_tokenizer(folder: Path) -> Any:
    """Loads a folder that has everything but a vocabulary."""
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(folder, scratch, dirs_exist_ok=True)
        Tokenizer(models.BPE({"a": 0}, [])).save(str(Path(scratch) / "tokenizer.json"))
        return AutoTokenizer.from_pretrained(scratch)


def render(tokenizer: Any, messages: list[dict[str, str]], **arguments: Any) -> str | None:
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False, **arguments))
    except TEMPLATE_ERRORS:
        return None


def render_features(variables: dict[str, Any]) -> list[dict[str, Any]]:
    tokenizer = load_tokenizer(DATA / "models" / "named")  # It has no special tokens.
    cases = []
    for line in (DATA / "features.txt").read_text(encoding="utf-8").split("\n"):
        if line and not line.startswith("# "):
            source = line.translate(CONTROL_PICTURES)
            output = render(tokenizer, chat_template=source, **variables)
            cases.append({"template": source, "output": output})
    return cases


def render_chats(chats: dict[str, Any]) -> list[dict[str, Any]]:
    cases = []
    for folder in sorted((DATA / "models").iterdir()):
        tokenizer = load_tokenizer(folder)
        for name, chat in chats.items():
            output = render(
                tokenizer,
                chat["messages"],
                add_generation_prompt=chat["add_generation_prompt"],
                **chat["variables"],
            )
            cases.append({"model": folder.name, "chat": name, "output": output})
    return cases


def write_cases(name: str, cases: list[dict[str, Any]]) -> None:
    lines = ",\n".join(json.dumps(case, ensure_ascii=False) for case in cases)
    (DATA / name).write_text(f"[\n{lines}\n]\n", encoding="utf-8")
    num_refused = sum(case["output"] is None for case in cases)
    print(f"{name}: {len(cases)} cases, {num_refused} of them refused")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    inputs = json.loads((DATA / "inputs.json").read_text(encoding="utf-8"))
    write_cases("expected_features.json", render_features(inputs["features"]))
    write_cases("expected_chats.json", render_chats(inputs["chats"]))


if __name__ == "__main__":
    main()
