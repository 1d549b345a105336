"""Random walks through the masks of a schema's grammar, held to the jsonschema package."""

import json
import subprocess

from jsonschema import Draft202012Validator

from harness.paths import BIN, TINY
from harness.schemas import make_schema


def test_every_finished_walk_meets_its_schema() -> None:
    schemas = [make_schema(seed) for seed in range(240)]
    output = subprocess.run(
        [BIN.parent / "test-bin/grammar_walk", TINY, "8"],
        input="".join(json.dumps(schema) + "\n" for schema in schemas).encode(),
        stdout=subprocess.PIPE,
        check=True,
    ).stdout
    for schema, line in zip(schemas, output.splitlines(), strict=True):
        texts = json.loads(line)
        assert isinstance(texts, list), (texts, schema)
        assert texts, f"no walk ended for {schema}"
        validator = Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)
        for text in texts:
            validator.validate(json.loads(text))
