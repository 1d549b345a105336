#!/usr/bin/env python3
"""Writes tests/data/tokenizers: two small tokenizers, and transformers' output for their variants.

Needs the packages of tools/requirements-reference.txt. The output is the same on every run.
"""

import argparse
import itertools
import json
import random
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoTokenizer

Json = dict[str, Any]

CORPUS = """\
The ferry leaves the harbour at 7, and the ferry returns at 19. It's a short trip, isn't it?
We'll carry the letters to the island; they're waiting there, and they've waited since the spring.
Hello world! Hello there, said the keeper. I'm the one who lights the lamp in the evening.
The lamp turns 120 times an hour, so in 2024 it turned more than 500000 times.

def count(pages):
    total = 0
    for page in pages:
        total += len(page)
    return total


Le café près de la mer était fermé. Das Boot fährt über den See. Привет, море! 海の上の船。
aaaa aaaaaaaa ... !!! THE END
"""

TEXTS = [
    "",
    " ",
    "Hello world",
    " the  ferry   12 \n\n3 ",
    "\t\tthe\r\n\r\n end\n",
    "It's WE'LL they'Re it'\u017f \u2019s '\u212a",
    "1234567 \u0663\u0664 \u00bd\u2167 x2",
    "caf\u00e9 cafe\u0301 a\u0301\u0323 \u212b \u0958",
    "\u1100\u1161\u11a8 \uac00\u11a7 \U00011935\U00011930 a\u1ac1\u0323",
    "a \u180e\u180e b\u00a0\u00a0c\u0085\u2028 \u3000\x1c\u200b",
    "\U0001f600\U0001f468\u200d\U0001f469 \u6d77\u306e\u8239\ufffd",
    "a\U00031350\u1c89 1\U00011f50\U00011de0 !\U0001fae8",  # Unicode 15 to 17
    "\x00\x7f\u00ad\U0010ffff",
    "\u2581the\u2581\u2581 \u0120the <0x41>",
    "aaaaaaaaaaa HTTPServer/v2//\n",
    "<s>the</s> the <s> <unk></s",
    "<|im_start|>user\nHi<|im_end|> <|im_end|<|endoftext|>",
    "a \u2003<L> b <R> \n c <L><R>  <L>",
    "cat cats _cat cat. \u00e9cat cat\u0301 1cat\u00bd cat",
    "<a><a>b <a>bc x y x y <pad><new>",
]

# What random texts are made of, besides arbitrary characters.
FRAGMENTS = [
    *" \n\t\r-.'/aA1\u00e9\u0301\u0323\u180e\u00a0\u2581\u6d77\U0001f600",
    *["  ", " the", "ferry", "'s", "'LL", "20", "--", "cat", "x y"],
    *["<s>", "</s>", "<|im_end|>", "<L>", "<R>", "<a>", "<a>b"],
]

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LLAMA3_WORDS = (
    CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_WORDS = LLAMA3_WORDS.replace("{1,3}", "")
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
NEMO_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PHI4_WORDS = NEMO_WORDS.replace(f"{LOWER}+|", f"{LOWER}+{CONTRACTIONS}?|").replace(
    rf"{LOWER}*|\p{{N}}", rf"{LOWER}*{CONTRACTIONS}?|\p{{N}}{{1,3}}"
)


@dataclass
class Variant:
    """One of the two tokenizers, with some members of its files replaced."""

    name: str
    base: str
    sections: Json = field(default_factory=dict)  # of tokenizer.json
    model: Json = field(default_factory=dict)  # of its "model"
    config: Json | None = None  # all of tokenizer_config.json
    special_tokens_map: Json | None = None


def step(kind: str, **options: Any) -> Json:
    return {"type": kind, **options}


def byte_level(prefix: bool = False, regex: bool = True) -> Json:
    return step("ByteLevel", add_prefix_space=prefix, trim_offsets=False, use_regex=regex)


def metaspace(scheme: str, cut: bool, replacement: str = "\u2581") -> Json:
    return step("Metaspace", replacement=replacement, prepend_scheme=scheme, split=cut)


def split(pattern: Json, behavior: str = "Isolated", invert: bool = False) -> Json:
    return step("Split", pattern=pattern, behavior=behavior, invert=invert)


def replace(old: str, new: str, kind: str = "String") -> Json:
    return step("Replace", pattern={kind: old}, content=new)


def chain(*steps: Json) -> Json:
    return step("Sequence", pretokenizers=list(steps))


def marked(*steps: Json) -> Json:
    """Puts the token of byte 1 before each word, so that every cut shows in the ids."""
    return chain(*steps, metaspace("always", cut=False, replacement="\u0101"))


def template(items: str, ids: dict[str, list[int]]) -> Json:
    single = [
        {"Sequence" if item == "A" else "SpecialToken": {"id": item, "type_id": 0}}
        for item in items.split()
    ]
    pair = [*single, {"Sequence": {"id": "B", "type_id": 1}}]
    table = {name: {"id": name, "ids": i, "tokens": [name] * len(i)} for name, i in ids.items()}
    return step("TemplateProcessing", single=single, pair=pair, special_tokens=table)


def token(content: str, *flags: str) -> Json:
    names = ["single_word", "lstrip", "rstrip", "normalized", "special"]
    return {"content": content, **{name: name in flags for name in names}}


def train(specials: list[str], pre_tokenizer: Any, alphabet: list[str], size: int) -> Json:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([CORPUS], trainer)
    file: Json = json.loads(tokenizer.to_str())
    return file


def make_byte_level() -> tuple[Json, Json]:
    """Like SmolLM2's: no BOS, merges as strings."""
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    file = train(specials, words, pre_tokenizers.ByteLevel.alphabet(), 480)
    file["model"]["merges"] = [" ".join(pair) for pair in file["model"]["merges"]]
    file["pre_tokenizer"] = chain(step("Digits", individual_digits=True), byte_level())
    file["decoder"] = byte_level()
    chat = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    return file, {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>", "chat_template": chat}


def make_sentencepiece() -> tuple[Json, Json]:
    """Like Llama 2's: BOS, byte fallback, newlines as bytes, merges as pairs."""
    specials = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    words = [pre_tokenizers.Split("\n", "removed"), pre_tokenizers.Metaspace()]
    file = train(specials, pre_tokenizers.Sequence(words), [], 480)
    model = file["model"]
    model["vocab"]["\u2581\u2581"] = len(model["vocab"])
    model["merges"].append(["\u2581", "\u2581"])
    model.update(unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    normalizers = [step("Prepend", prepend="\u2581"), replace(" ", "\u2581")]
    strip = step("Strip", content=" ", start=1, stop=0)
    decoders = [replace("\u2581", " "), step("ByteFallback"), step("Fuse"), strip]
    file.update(
        added_tokens=file["added_tokens"][:3],
        normalizer=step("Sequence", normalizers=normalizers),
        pre_tokenizer=None,
        post_processor=template("<s> A", {"<s>": [1]}),
        decoder=step("Sequence", decoders=decoders),
    )
    chat = (
        "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    roles = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return file, {**roles, "add_bos_token": True, "chat_template": chat}


def byte_level_variants(file: Json) -> Iterator[Variant]:
    def variant(name: str, pre_tokenizer: Json, **sections: Any) -> Variant:
        return Variant(name, "byte_level", {"pre_tokenizer": pre_tokenizer, **sections})

    def words(regex: str, behavior: str = "Isolated", invert: bool = False) -> Json:
        return marked(split({"Regex": regex}, behavior, invert), byte_level(regex=False))

    yield Variant("byte_level", "byte_level")
    yield variant("gpt2", marked(byte_level()), post_processor=byte_level())
    yield variant("prefix_space", byte_level(prefix=True))
    yield variant("qwen", words(QWEN_WORDS), normalizer=step("NFC"))
    yield variant("nemo", words(NEMO_WORDS))
    yield variant("stablelm2", words(QWEN_WORDS, "Removed", invert=True))
    yield variant("phi4", words(PHI4_WORDS, "Removed", invert=True))
    bos = template("bos A", {"bos": [0]})
    processors = step("Sequence", processors=[byte_level(), bos])
    yield variant("llama3", words(LLAMA3_WORDS), post_processor=processors)
    few_merges = {"ignore_merges": True, "merges": file["model"]["merges"][:10]}
    yield Variant("ignore_merges", "byte_level", model=few_merges)
    yield variant("empty_matches", words(r"\d*"))
    yield variant("other_syntax", words(r"^\P{L}|\s+$|[\u3040-\u30ff\p{S}]+|(?<=a)\p{P}|\x{41}."))
    for name, individual in [("single_digits", True), ("digit_runs", False)]:
        digits = step("Digits", individual_digits=individual)
        yield variant(name, marked(digits, byte_level(regex=False)))
    behaviors = ["Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous"]
    for behavior, invert in itertools.product(behaviors, [False, True]):
        cut = split({"Regex": r"[\s.]"} if invert else {"String": " "}, behavior, invert)
        name = f"split_{behavior}{'_inverted' * invert}"
        yield variant(name, marked(cut, byte_level(regex=False)))


def sentencepiece_variants(file: Json) -> Iterator[Variant]:
    base = "sentencepiece"
    yield Variant("sentencepiece", base)
    for scheme, cut in itertools.product(["always", "first", "never"], [False, True]):
        spaces = metaspace(scheme, cut)
        sections = {"normalizer": None, "pre_tokenizer": spaces}
        if cut:
            sections["decoder"] = spaces
        yield Variant(f"metaspace_{scheme}{'_split' * cut}", base, sections)
    gemma = {
        "normalizer": replace(" ", "\u2581"),
        "pre_tokenizer": split({"String": " "}, "MergedWithPrevious"),
        "decoder": step("Sequence", decoders=file["decoder"]["decoders"][:3]),
    }
    yield Variant("gemma", base, gemma)
    yield Variant("regex_replace", base, {"normalizer": replace(r"\s+", "\u2581", "Regex")})
    yield Variant("fused_unknown", base, model={"byte_fallback": False})
    yield Variant("unknown", base, model={"byte_fallback": False, "fuse_unk": False})
    yield Variant("no_unknown", base, model={"byte_fallback": False, "unk_token": None})
    few = ["<unk>", "<s>", "</s>", "\u2581", "a", "<0x0A>", "<0xC3>", "<0xA9>", "<0x65>"]
    few_bytes = {"vocab": {text: i for i, text in enumerate(few)}, "merges": []}
    yield Variant("few_bytes", base, model=few_bytes)
    frame = template("two A </s>", {"two": [1, 0], "</s>": [2]})
    yield Variant("bos_and_eos", base, {"post_processor": frame})


def added_token_variants(base: str, file: Json) -> Iterator[Variant]:
    extra = [
        token("<L>", "lstrip", "special"),
        token("<R>", "rstrip"),
        token("cat", "single_word"),
        token("<a>"),
        token("<a>b"),
        token("x y", "normalized"),
        token("e\u0301 a", "normalized", "lstrip"),
        token("\n\n", "rstrip"),
    ]
    vocab = file["model"]["vocab"]
    fresh = itertools.count(len(vocab))
    numbered = [{"id": vocab.get(t["content"]) or next(fresh), **t} for t in extra]
    yield Variant(f"added_to_{base}", base, {"added_tokens": file["added_tokens"] + numbered})


def config_variants(file: Json) -> Iterator[Variant]:
    base, size = "sentencepiece", len(file["model"]["vocab"])
    roles = {"bos_token": "<s>", "eos_token": {"__type": "AddedToken", **token("</s>")}}
    flags = {**roles, "add_bos_token": False, "add_eos_token": True}
    yield Variant("config_cannot_change_frame", base, config=flags)
    flags = {**roles, "add_bos_token": True}
    yield Variant("config_cannot_add_frame", base, {"post_processor": None}, config=flags)
    table = {"0": token("<unk>", "rstrip"), str(size): token("<new>"), str(size + 1): token("<a>")}
    yield Variant(
        "config_table",
        base,
        config={"added_tokens_decoder": table, "eos_token": "<new>", "bos_token": "<s>"},
        special_tokens_map={"eos_token": "</s>", "pad_token": "<pad>"},
    )
    plain = [{"id": size + i, **token(text)} for i, text in enumerate(["<new>", "<a>", "<pad>"])]
    yield Variant(
        "config_names_plain_tokens",
        base,
        {"added_tokens": file["added_tokens"] + plain},
        config={"eos_token": "<new>", "image_token": "<pad>", "additional_special_tokens": ["<a>"]},
    )
    names = {"pad_token": "<pad>", "eos_token": "<new>", "image_token": "a"}
    yield Variant("config_names", base, config={**names, "additional_special_tokens": ["<a>"]})
    yield Variant(
        "config_map",
        base,
        config={"eos_token": "</s>"},
        special_tokens_map={
            "eos_token": token("<R>", "rstrip"),
            "additional_special_tokens": ["<a>"],
        },
    )


def random_text(rng: random.Random) -> str:
    def fragment() -> str:
        if rng.random() < 0.8:
            return rng.choice(FRAGMENTS)
        code = rng.randrange(rng.choice([0x100, 0x3100, 0x20000]))
        return "?" if 0xD800 <= code < 0xE000 else chr(code)

    return "".join(fragment() for _ in range(rng.randint(1, 12)))


def spoils_characters(reference: Any, ids: list[int]) -> bool:
    """Whether a run of byte tokens mixes characters with bad bytes; see docs/tokenizers.md."""
    for skip in (False, True):
        kept = [i for i in ids if not (skip and i in reference.added_tokens_decoder)]
        for run in re.findall("(?:<0x..>)+", "".join(reference.convert_ids_to_tokens(kept))):
            data = bytes.fromhex(run.replace("<0x", "").replace(">", ""))
            if 0 < len(data.decode(errors="ignore").encode()) < len(data):
                return True
    return False


def decoding(reference: Any, ids: list[int], text: str | None = None) -> Json:
    """Leaves out "decoded" if it is `text`, and "skipping" if it is "decoded"."""
    decoded, skipping = (reference.decode(ids, skip_special_tokens=s) for s in (False, True))
    case: Json = {"ids": ids}
    if decoded != text:
        case["decoded"] = decoded
    if skipping != decoded:
        case["skipping"] = skipping
    return case


def expectations(reference: Any, texts: list[str], num_decodings: int) -> Json:
    rng = random.Random(2)
    noise = ([rng.randrange(len(reference)) for _ in range(6)] for _ in itertools.count())
    noise = (ids for ids in noise if not spoils_characters(reference, ids))
    return {
        "vocab_size": len(reference),
        "eos_tokens": [] if reference.eos_token is None else [reference.eos_token_id],
        "framed_hello": reference.encode("Hello"),
        "encodings": [
            decoding(reference, reference.encode(text, add_special_tokens=False), text)
            for text in texts
        ],
        "decodings": [decoding(reference, i) for i in itertools.islice(noise, num_decodings)],
    }


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")) + "\n"


def write_folder(folder: Path, file: Json, config: Json, tokens_map: Json | None = None) -> None:
    # The class that makes transformers follow tokenizer.json, not rules of its own.
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **config}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(to_json(file), "utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n")
    if tokens_map is not None:
        (folder / "special_tokens_map.json").write_text(to_json(tokens_map), "utf-8")


def load_reference(variant: Variant, file: Json, config: Json) -> Any:
    file = {**file, **variant.sections, "model": {**file["model"], **variant.model}}
    with tempfile.TemporaryDirectory() as folder:
        write_folder(Path(folder), file, variant.config or config, variant.special_tokens_map)
        return AutoTokenizer.from_pretrained(folder)


def vocab_and_merges_variants(file: Json) -> Iterator[tuple[str, Json]]:
    """The files that go beside vocab.json and merges.txt."""
    size = len(file["model"]["vocab"])
    gpt2 = {"tokenizer_class": "GPT2Tokenizer"}
    yield "gpt2", {"config.json": {"model_type": "gpt2"}}
    yield "phi", {"config.json": {"model_type": "phi"}}
    yield "class_in_config", {"config.json": {"model_type": "llama", **gpt2}}
    configs: dict[str, Json] = {
        "prefix_space": {"add_prefix_space": True},
        "framed": {"add_bos_token": True, "add_eos_token": True, "bos_token": "<s>"},
        "no_roles": {"add_bos_token": True, "bos_token": None, "eos_token": None},
        "codegen": {"tokenizer_class": "CodeGenTokenizer", "add_bos_token": True},
    }
    for name, config in configs.items():
        yield name, {"tokenizer_config.json": gpt2 | config}
    added = {"added_tokens.json": {"<pad>": size + 1, "  ": size, "<L>": size + 2, "<R>": size + 3}}
    roles = {"pad_token": "<pad>", "eos_token": {"content": "<L>"}}
    yield "added", added | {"tokenizer_config.json": gpt2, "special_tokens_map.json": roles}
    extras = {"additional_special_tokens": ["<R>"]}
    yield "extras", added | {"tokenizer_config.json": gpt2 | extras}
    table = {"added_tokens_decoder": {str(size): {"content": "cat", "single_word": True}}}
    yield "table", added | {"tokenizer_config.json": gpt2 | table}


def write_vocab_and_merges(folder: Path, file: Json, texts: list[str]) -> None:
    folder.mkdir(exist_ok=True)
    Tokenizer.from_str(to_json(file)).model.save(str(folder))
    with (folder / "variants.jsonl").open("w", encoding="utf-8") as lines:
        for name, files in vocab_and_merges_variants(file):
            with tempfile.TemporaryDirectory() as scratch:
                shutil.copytree(folder, scratch, dirs_exist_ok=True)
                for file_name, contents in files.items():
                    Path(scratch, file_name).write_text(to_json(contents), "utf-8")
                reference = AutoTokenizer.from_pretrained(scratch)
            lines.write(to_json({"name": name, "files": files} | expectations(reference, texts, 2)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default_out = Path(__file__).resolve().parent.parent / "tests/data/tokenizers"
    parser.add_argument("--output", type=Path, default=default_out)
    parser.add_argument("--random", type=int, default=12, help="random cases for each variant")
    args = parser.parse_args()

    bases = {"byte_level": make_byte_level(), "sentencepiece": make_sentencepiece()}
    variants = [
        *byte_level_variants(bases["byte_level"][0]),
        *sentencepiece_variants(bases["sentencepiece"][0]),
        *config_variants(bases["sentencepiece"][0]),
    ]
    for name, (file, config) in bases.items():
        write_folder(args.output / name, file, config)
        variants += added_token_variants(name, file)

    rng = random.Random(1)
    texts = TEXTS + [random_text(rng) for _ in range(args.random)]
    (args.output / "texts.json").write_text(json.dumps(texts, indent=0) + "\n")
    with (args.output / "variants.jsonl").open("w", encoding="utf-8") as lines:
        for variant in variants:
            reference = load_reference(variant, *bases[variant.base])
            lines.write(to_json(asdict(variant) | expectations(reference, texts, args.random)))
    write_vocab_and_merges(args.output / "vocab_and_merges", bases["byte_level"][0], texts)


if __name__ == "__main__":
    main()
