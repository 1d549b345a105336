"""Real checkpoints that llama.cpp has converted and quantised, against llama.cpp on the same file.

KVRELAY_LLAMA_CPP names llama.cpp's source, with llama-quantize and llama-perplexity in build/bin.
Its converter needs sentencepiece. The files are kept in KVRELAY_GGUF_DIR, if that is set.
"""

import math
import os
import random
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from tokenizers.pre_tokenizers import Digits, Sequence
from transformers import PreTrainedTokenizerFast

from harness.calls import command_json, post_json
from harness.hub_models import SMOLLM2, pull
from harness.paths import ROOT
from harness.processes import run
from harness.workers import started

GRANITE_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# Neither model has seen these. On a text that one knows by heart, such as a licence, a few tokens
# decide the perplexity.
DOCUMENTS = [path.read_text() for path in sorted(ROOT.glob("docs/*.md"))]
WINDOW, NUM_WINDOWS = 512, 32
FIRST_SCORED = WINDOW // 2 + 1


def llama_cpp(program, *arguments):
    if "KVRELAY_LLAMA_CPP" not in os.environ:
        pytest.skip("KVRELAY_LLAMA_CPP does not name a build of llama.cpp")
    path = Path(os.environ["KVRELAY_LLAMA_CPP"], program)
    interpreter = [sys.executable] if path.suffix == ".py" else []
    result = run(*interpreter, path, *arguments, timeout=3600)
    assert result.returncode == 0, result.stderr
    return result.stdout + result.stderr


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    folder = Path(os.environ.get("KVRELAY_GGUF_DIR") or tmp_path_factory.mktemp("gguf"))

    def make(model, kind):
        path = folder / f"{model.split('/')[1]}-{kind}.gguf"
        if not path.exists() and kind == "BF16":
            llama_cpp("convert_hf_to_gguf.py", pull(model), "--outtype", "bf16", "--outfile", path)
        elif not path.exists():
            llama_cpp("build/bin/llama-quantize", make(model, "BF16"), path, kind)
        return path

    return make


def score_with_llama_cpp(file, text, predictions):
    """Its perplexity, its tokens by window, and its logprobs by window and scored position."""
    flags = [
        "-c",
        WINDOW,
        "-b",
        WINDOW,
        "--chunks",
        NUM_WINDOWS,
        "--kl-divergence-base",
        predictions,
    ]
    report = llama_cpp("build/bin/llama-perplexity", "-m", file, "-f", text, "--no-escape", *flags)
    vocab_size = int(np.fromfile(predictions, np.int32, 1, offset=12)[0])
    tokens = np.fromfile(predictions, np.int32, WINDOW * NUM_WINDOWS, offset=20)
    # A row is a scale and a minimum, and then the logprobs in 16 bits.
    row = np.dtype([("scale", "f4"), ("min", "f4"), ("steps", "u2", vocab_size + vocab_size % 2)])
    rows = np.memmap(predictions, row, "r", offset=20 + tokens.nbytes).reshape(NUM_WINDOWS, -1)
    perplexity = float(re.search(rf"\[{NUM_WINDOWS}\]([\d.]+)", report)[1])
    return perplexity, tokens.reshape(NUM_WINDOWS, -1).tolist(), rows


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K_M", "IQ4_XS"])
@pytest.mark.parametrize("model", [SMOLLM2, GRANITE_MOE])
def test_tokens_and_perplexity_are_those_of_llama_cpp(gguf, tmp_path, model, kind):
    file = gguf(model, kind)
    text = tmp_path / "text"
    # llama-perplexity reads a special token's name as plain text, and a worker as that token.
    text.write_text("".join(DOCUMENTS).replace("<|", "<")[:100_000])
    theirs, windows, rows = score_with_llama_cpp(file, text, tmp_path / "predictions")
    logprobs, gaps = [], []
    with started("up", model=file, threads=None) as pair, pair.client(timeout=600) as client:
        ids = command_json(pair.grpc, "tokenize", "--prompt-file", text)["token_ids"]
        assert ids[: WINDOW * NUM_WINDOWS] == [token for window in windows for token in window]
        for window, predictions in zip(windows, rows, strict=True):
            for length in range(FIRST_SCORED, WINDOW, 64):
                reply = client.generate(
                    window[:length], max_tokens=1, temperature=0, ignore_eos=True
                )
                assert length > FIRST_SCORED or reply.usage.remote_tokens > 0
                row = predictions[length - FIRST_SCORED]
                steps = row["steps"].max() - row["steps"][reply.choices[0].token_ids[0]]
                gaps.append(float(steps * row["scale"]))
            body = {"prompt": window, "echo": True, "logprobs": 0, "max_tokens": 0}
            reply = post_json(pair.url + "/v1/completions", **body)
            logprobs += reply["choices"][0]["logprobs"]["token_logprobs"][FIRST_SCORED:]
    ours = math.exp(-sum(logprobs) / len(logprobs))
    print(f"perplexity {ours:.4f} against {theirs}: {ours / theirs - 1:+.2%}")
    print(f"{gaps.count(0)} of {len(gaps)} greedy tokens equal; the largest gap is {max(gaps):.3f}")
    # Both round their inputs, each in its own way, which may swap two tokens that are nearly tied.
    # For IQ4_XS llama.cpp rounds 256 inputs with one scale. That alone puts Granite's perplexity
    # 0.8% above that of f32 arithmetic, and its best token up to 1.1 below f32's in logprob.
    lead, largest_gap = (0.01, 1.1) if kind == "IQ4_XS" else (0.005, 0.5)
    assert -lead <= ours / theirs - 1 <= 0.005
    assert gaps.count(0) >= 0.9 * len(gaps)
    assert max(gaps) < largest_gap


@pytest.mark.parametrize("model", [SMOLLM2, GRANITE_MOE])
def test_the_tokenizer_and_the_template_are_those_that_were_converted(gguf, model):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(pull(model))
    pieces = [
        *" \t\n\r'.,1９aZéñ海🌊\u0301\u00a0\u180e",
        "  ",
        "'ll",
        *tokenizer.all_special_tokens,
    ]
    noise = "".join(random.Random(1).choices(pieces, k=50_000))
    if model == GRANITE_MOE:  # The converter names a tokenizer that has this step too.
        steps = [Digits(individual_digits=True), tokenizer.backend_tokenizer.pre_tokenizer]
        tokenizer.backend_tokenizer.pre_tokenizer = Sequence(steps)
    with started("up", model=gguf(model, "Q8_0"), threads=None) as pair:
        for text in [*DOCUMENTS, noise]:
            reply = command_json(pair.grpc, "tokenize", "--prompt-file", "-", stdin=text)
            assert reply["token_ids"] == tokenizer(text).input_ids
        if tokenizer.chat_template:
            messages = [
                {"role": "system", "content": "Be brief."},
                {"role": "user", "content": "Hi"},
            ]
            expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
            reply = command_json(pair.grpc, "tokenize", "--prompt", "Hi", "--system", "Be brief.")
            assert reply["token_ids"] == expected["input_ids"]
