"""Usage: seeds.py TARGET FOLDER. Writes a fuzzer's first inputs to FOLDER, from the fixtures, and
to FOLDER.dict the words that its parser looks for."""

import json
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests/data"
TEXTS = json.loads((DATA / "tokenizers/texts.json").read_bytes())
CHATS = json.loads((DATA / "templates/inputs.json").read_bytes())["chats"].values()


def parts(*values):
    """As TakePart() reads them. What is neither bytes nor text is written as JSON."""
    texts = (v if isinstance(v, bytes | str) else json.dumps(v, ensure_ascii=False) for v in values)
    return b"\0".join(text if isinstance(text, bytes) else text.encode() for text in texts)


def message(name, text):
    command = ["protoc", "-Iproto", f"--encode=kvrelay.v1.{name}", "kvrelay/v1/kv_state.proto"]
    return subprocess.check_output(command, input=text.encode(), cwd=ROOT)


def state_files():
    """Each sample's header and tensors. Version 1 is cut to one layer and heads of one element."""
    for path in sorted(DATA.glob("state/v2/*.safetensors")):
        file = path.read_bytes()
        start = 8 + int.from_bytes(file[:8], "little")
        header = json.loads(file[8:start])
        for key in ("checksums", "fingerprint"):
            header["__metadata__"].pop(key, None)
        yield parts(header, file[start:])
    for path in sorted(DATA.glob("state/v1/*.safetensors")):
        file = path.read_bytes()
        start = 8 + int.from_bytes(file[:8], "little")
        header = json.loads(file[8:start])
        metadata = header.pop("__metadata__") | {"num_layers": "1", "head_dim": "1"}
        del metadata["checksums"], metadata["fingerprint"]
        header = {name: t for name, t in header.items() if not re.match(r"layers\.[1-9]", name)}
        data = b""
        for name, tensor in header.items():
            begin, end = tensor["data_offsets"]
            if name.endswith("_cache"):
                end = begin + (end - begin) // tensor["shape"][3]
                tensor["shape"][3] = 1
            tensor["data_offsets"] = [len(data), len(data) + end - begin]
            data += file[start + begin : start + end]
        yield parts({"__metadata__": metadata} | header, data)


def gguf_headers():
    """The start of each small file, which holds its header."""
    for path in sorted([*DATA.glob("gguf/*/*.gguf"), *DATA.glob("quantized/*/model.gguf")]):
        file = path.read_bytes()
        yield file[: max(file.rfind(b".weight"), file.rfind(b".bias")) + 256]


def quantized_modules():
    for path in sorted(DATA.glob("quantized/*/model.safetensors")):
        file = path.read_bytes()
        header = json.loads(file[8 : 8 + int.from_bytes(file[:8], "little")])
        config = json.loads(path.with_name("config.json").read_bytes())
        shapes = {
            name.removeprefix("model.layers.0.mlp."): [tensor["dtype"], *tensor["shape"]]
            for name, tensor in header.items()
            if "0.mlp." in name and "up_proj" in name
        }
        # The first suits a weight_shape, and the others a g_idx.
        for numbers in ([64, 0, 128, 0], [0, 1, 2, 3], [0, 1], [0]):
            data = b"".join(number.to_bytes(4, "little") for number in numbers)
            yield parts({"quantization_config": config["quantization_config"]}, shapes, data)


def manifests():
    chat = json.dumps({"messages": [{"role": "user", "content": "Hi", "first_token": 1}]})
    shared = """batch_size: 2 kv_layout: "NHD" dtype: D_TYPE_F16 seq_lens: [3, 4] next_free_page: 3
        fingerprint {weights: "a"}"""
    versions = (
        "version: 1 num_layers: 2 num_heads: 1 head_dim: 2",
        """version: 2 num_layers: 3 layers {num_heads: 1 head_dim: 2} layers {} layers {recurrent
        {num_heads: 1 key_dim: 2 value_dim: 2 num_conv_rows: 3 num_channels: 6}}""",
    )
    for rest in (
        """format: "dense" page_size: 4 page_indices_per_request: [{pages: 0}, {pages: 1}]""",
        f"""format: "paged" page_size: 2 tokens: [5, 6, 7, 5, 6, 8, 9] next_position: [3, 20]
        page_indices_per_request: [{{pages: [0, 1]}}, {{pages: [0, 2]}}]
        positions: [{{count: 3}}, {{count: 2}}, {{first: 10 count: 2}}]
        chats_json: ["", {json.dumps(chat)}]""",
    ):
        yield from (message("KvManifest", f"{version} {shared} {rest}") for version in versions)


def chunks():
    for dtype, slot_bytes in enumerate((16, 8, 8, 12)):
        stream = bytes([dtype * 5])
        for layer, first, count in ((0, 2, 4), (1, 2, 9), (0, 6, 5), (2, 1, 1)):
            size = 16 if layer == 2 else count * slot_bytes  # Layer 2 is recurrent.
            place = f"layer: {layer} first_position: {first} num_tokens: {count} num_heads: 1"
            chunk = message("KvChunk", f'{place} payload: "{"<" * size}"')
            stream += bytes([len(chunk)]) + chunk
        yield stream


def tokenizers():
    """Every variant, with few enough tokens that mutations reach the rest of the file."""
    lines = (DATA / "tokenizers/variants.jsonl").read_bytes().splitlines()
    for variant in map(json.loads, lines):
        folder = DATA / "tokenizers" / variant["base"]
        file = json.loads((folder / "tokenizer.json").read_bytes()) | variant["sections"]
        model = file["model"] = file["model"] | variant["model"]
        merges = [m.split(" ") if isinstance(m, str) else m for m in model["merges"][:4]]
        wanted = {*"ael1", "<0xC3>", "<0xA9>"} | {t for a, b in merges for t in (a, b, a + b)}
        vocab = [token for token, i in model["vocab"].items() if i < 3 or token in wanted]
        ids = {token: i for i, token in enumerate(vocab)}
        model |= {"merges": model["merges"][:4], "vocab": dict(ids)}
        config = variant["config"] or json.loads((folder / "tokenizer_config.json").read_bytes())
        for token in file["added_tokens"]:
            token["id"] = ids.setdefault(token["content"], len(ids))
        text = " ".join([*TEXTS, *ids])
        yield parts(file, config, variant["special_tokens_map"] or {}, text)


def templates():
    for feature in json.loads((DATA / "templates/expected_features.json").read_bytes()):
        yield parts(feature["template"])
    for path in sorted(DATA.glob("templates/models/**/*.jinja")):
        for chat in CHATS:
            yield parts(path.read_bytes(), chat["variables"] | {"messages": chat["messages"]})


def bodies():
    options = {"n": 2, "seed": 1, "stop": ["a"], "logit_bias": {"5": -1.5}, "max_tokens": 3}
    call = {"function": {"name": "f", "arguments": '{"a": [1]}'}}
    asked = {"role": "user", "content": [{"type": "text", "text": "Hi"}]}
    for prompt in ("Hi", ["a", "b"], [1, 2], [[1], [2, 3]]):
        yield parts({"prompt": prompt, "echo": True, "logprobs": 1} | options)
    yield parts({"prompt": "a", "stream": True, "stream_options": {"include_usage": True}})
    yield parts({"messages": [asked, {"role": "assistant", "tool_calls": [call]}]} | options)
    schema = {"type": "object", "properties": {"a": {"enum": [1, "b"]}}, "required": ["a"]}
    tool = {"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [tool]}}
    for choice in ("none", "required", tool, allowed):
        yield parts({"messages": [asked], "tools": [tool], "tool_choice": choice})
    for constraint in (
        {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
        {"response_format": {"type": "structural_tag", "format": {"type": "any_text"}}},
        {"structured_outputs": {"choice": ["a", "b"], "json_object": False}},
        {"json_schema": json.dumps(schema)},
        {"guided_regex": "a+", "continue_final_message": True, "reasoning_effort": "low"},
    ):
        yield parts({"messages": [asked], "tools": [tool]} | constraint)
    for chat in CHATS:
        yield parts({"messages": chat["messages"], "chat_template_kwargs": chat["variables"]})


def replies():
    cases = json.loads((DATA / "chat/expected.json").read_bytes())
    for index, name in enumerate(sorted(cases)):
        yield from (bytes([index, 0]) + case["text"].encode() for case in cases[name]["answers"])


def torch_files():
    for folder in ("views", "refused"):
        yield from (path.read_bytes() for path in sorted(DATA.glob(f"torch/{folder}/*.bin")))


def traces():
    header = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
    for time in ("2023-11-16 18:15:46.25", "01/02/2023 6:15:46 PM", "1700158546250", "0.5"):
        yield parts(f'{header}{time},374,44\n{time},"1,396",109\n')
    line = {"timestamp": 1000, "input_length": 600, "output_length": 44, "hash_ids": [0, 1]}
    yield parts([line, line])
    yield parts(line) + b"\n" + parts(line)
    yield '{"prompt": "Hi", "id": 1, "max_tokens": 5}\n"é"'.encode("utf-16")
    yield from (parts({"messages": chat["messages"]}) for chat in CHATS)


# The seeds of each, and the sources whose string literals make its dictionary.
TARGETS = {
    "chunks": (chunks, "common/format/manifest.cc"),
    "gguf": (gguf_headers, "common/model/gguf/*.cc"),
    "manifest": (manifests, "decode_service/sessions/transcript.cc"),
    "openai": (bodies, "decode_service/openai/*.cc"),
    "quantized": (quantized_modules, "common/model/quantized/*.cc"),
    "reply": (replies, "common/chat/*.cc"),
    "safetensors": (state_files, "common/format/safetensors.cc"),
    "state_file": (state_files, "common/format/state_file_*.cc"),
    "template": (templates, "common/text/template/*.cc"),
    "text": (lambda: map(parts, TEXTS), "common/text/pipeline/*.cc"),
    "tokenizer": (tokenizers, "common/text/pipeline/*.cc"),
    "torch_file": (torch_files, "common/format/torch/*.cc"),
    "trace": (traces, "bench/load/t[ri]*.cc"),
}
EXTREMES = [2**30, 2**31 - 1, -(2**31), 2**63 - 1, -(2**63), 2**64, 1e308, "null", "[" * 60]


def main(target, folder):
    seeds, sources = TARGETS[target]
    Path(folder).mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(seeds()):
        Path(folder, f"seed-{index}").write_bytes(seed)
    code = "".join(path.read_text("utf-8") for path in ROOT.glob(sources))
    words = {*re.findall(r'"([\w.<>=%{}*/+-]{2,32})"', code, re.ASCII), *map(str, EXTREMES)}
    Path(f"{folder}.dict").write_text("".join(f'"{word}"\n' for word in sorted(words)))


if __name__ == "__main__":
    main(*sys.argv[1:])
