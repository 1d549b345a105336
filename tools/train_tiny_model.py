"""Trains models/tiny, the toy that the demo falls back on. Takes a few minutes on one thread.

The text is a list of topics, set apart by blank lines. Any `Q:` line of a topic may be followed by
any of its `A:` lines, and the question `*` stands for everything that the model was not taught.
Needs tools/requirements-reference.txt.
"""

import argparse
import json
import math
import random
import string
from dataclasses import dataclass
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import GenerationConfig, LlamaConfig, LlamaForCausalLM

ROOT = Path(__file__).resolve().parent.parent
TEXT = ROOT / "tools/tiny_model_text.txt"

SEED = 1
CONTEXT = 2048
NUM_STEPS = 1500
ROWS_PER_STEP = 6
ROW_TOKENS = 128
LONG_ROW_TOKENS = 1024  # every sixth step trains on one such row instead
PEAK_RATE = 2e-3
WARM_UP_STEPS = 50
UNSCORED = -100  # the label that the loss skips

PAD, START, END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
CHAT_TEMPLATE = """\
{% for turn in messages %}
<|im_start|>{{ turn.role }}
{{ turn.content }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}
"""
SYSTEM_PROMPTS = ["You are a helpful assistant.", "Answer briefly.", "Be kind and clear."]
OPENERS = ["What is", "What is the", "Who", "Why", "How do I", "Write a", "Tell me about", ""]


@dataclass
class Topic:
    questions: list[str]
    answers: list[str]


def read_topics() -> list[Topic]:
    def marked(block: str, mark: str) -> list[str]:
        return [line.removeprefix(mark) for line in block.splitlines() if line.startswith(mark)]

    return [Topic(marked(b, "Q: "), marked(b, "A: ")) for b in TEXT.read_text().split("\n\n")]


def train_tokenizer(topics: list[Topic]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=1024,
        special_tokens=[PAD, START, END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    lines = [line for topic in topics for line in topic.questions + topic.answers]
    tokenizer.train_from_iterator(lines + ["system", "user", "assistant"] * 20, trainer)
    return tokenizer


class Conversations:
    """Random chats about the topics, with enough noise that any prompt gets an answer."""

    def __init__(self, topics: list[Topic], tokenizer: Tokenizer) -> None:
        self.topics = topics
        self.tokenizer = tokenizer
        self.words = [word for topic in topics for line in topic.answers for word in line.split()]
        self.random = random.Random(SEED)

    def nonsense(self) -> str:
        def word() -> str:
            if self.random.random() < 0.5:
                return self.random.choice(self.words)
            letters = self.random.choice([string.ascii_lowercase] * 5 + [string.printable[:94]])
            return "".join(self.random.choices(letters, k=self.random.randint(1, 7)))

        words = [self.random.choice(OPENERS)] + [word() for _ in range(self.random.randint(1, 8))]
        return " ".join(words).strip() + self.random.choice(["?", ".", ""])

    def question(self, topic: Topic, max_sentences: int) -> str:
        text = self.random.choice(topic.questions)
        if text == "*":
            count = self.random.randint(1, max_sentences)
            sentences = [self.nonsense() for _ in range(self.random.randint(1, count))]
            return " ".join(self.random.choices(sentences, k=count))
        if self.random.random() < 0.2:
            text = text.lower()
        return text.rstrip("?.!") if self.random.random() < 0.2 else text

    def exchange(self, max_sentences: int) -> tuple[str, str]:
        """A prompt and its answer. A few prompts are bare text, with no chat markup."""
        weights = [
            len(topic.answers) * (3 if "*" in topic.questions else 1) for topic in self.topics
        ]
        (topic,) = self.random.choices(self.topics, weights)
        question = self.question(topic, max_sentences)
        answer = self.random.choice(topic.answers) + END
        if self.random.random() < 0.1:
            return question, "\n" + answer
        prompt = f"{START}user\n{question}{END}\n{START}assistant\n"
        if self.random.random() < 0.15:
            system = self.random.choice([*SYSTEM_PROMPTS, self.nonsense()])
            prompt = f"{START}system\n{system}{END}\n{prompt}"
        return prompt, answer

    def row(self, num_tokens: int) -> tuple[list[int], list[int], list[int]]:
        """Tokens, labels and positions. Gaps between turns stand in for a longer history."""
        tokens: list[int] = []
        labels: list[int] = []
        positions: list[int] = []
        while len(tokens) < num_tokens:
            prompt, answer = self.exchange(max_sentences=num_tokens // 32 - 2)
            asked = self.tokenizer.encode("\n" + prompt if tokens else prompt).ids
            answered = self.tokenizer.encode(answer).ids
            gap = self.random.randrange(CONTEXT // 2) if self.random.random() < 0.2 else 0
            first = positions[-1] + 1 + gap if positions else 0
            tokens += asked + answered
            labels += [UNSCORED] * len(asked) + answered
            positions += range(first, first + len(asked) + len(answered))
        return tokens[:num_tokens], labels[:num_tokens], positions[:num_tokens]


def train(model: LlamaForCausalLM, conversations: Conversations) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), fused=True)
    for step in range(1, NUM_STEPS + 1):
        decay = (1 + math.cos(math.pi * step / NUM_STEPS)) / 2
        optimizer.param_groups[0]["lr"] = PEAK_RATE * min(step / WARM_UP_STEPS, decay)
        sizes = [LONG_ROW_TOKENS] if step % 6 == 0 else [ROW_TOKENS] * ROWS_PER_STEP
        tokens, labels, positions = torch.tensor([conversations.row(n) for n in sizes]).unbind(1)
        # Without a mask, transformers would take each gap for the start of a separate sequence.
        mask = torch.ones_like(tokens)
        loss = model(tokens, attention_mask=mask, position_ids=positions, labels=labels).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)


def save(model: LlamaForCausalLM, tokenizer: Tokenizer, folder: Path) -> None:
    model.generation_config = GenerationConfig(
        eos_token_id=tokenizer.token_to_id(END), pad_token_id=tokenizer.token_to_id(PAD)
    )
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": END,
        "pad_token": PAD,
        "model_max_length": CONTEXT,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config, indent=2) + "\n")
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "models/tiny")
    output = parser.parse_args().output

    torch.set_num_threads(1)
    torch.manual_seed(SEED)
    topics = read_topics()
    tokenizer = train_tokenizer(topics)
    config = LlamaConfig(
        vocab_size=tokenizer.get_vocab_size(),
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=CONTEXT,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=tokenizer.token_to_id(END),
    )
    model = LlamaForCausalLM(config)
    train(model, Conversations(topics, tokenizer))
    save(model, tokenizer, output)


if __name__ == "__main__":
    main()
