"""Random turns and cuts of a chat session, compared with a trivial model of a session."""

import itertools
import random
from dataclasses import dataclass

import pytest

from harness.workers import client_of

END_TOKEN = 2


@dataclass(eq=False)
class Message:
    role: str


class Model:
    """A list of tokens, each with the message whose content it is, or None for the template's."""

    def __init__(self, client):
        self.client = client
        self.cells = []
        self.is_edited = False

    def tokens(self):
        return [token for token, _ in self.cells]

    def owners(self):
        return list(dict.fromkeys(owner for _, owner in self.cells if owner))

    def places(self, message):
        return [i for i, (_, owner) in enumerate(self.cells) if owner is message]

    def messages(self):
        contents = {owner: [t for t, o in self.cells if o is owner] for owner in self.owners()}
        return [
            {"role": owner.role, "content": self.client.detokenize(tokens)}
            for owner, tokens in contents.items()
        ]

    def write(self, text, owner=None):
        self.cells += [(token, owner) for token in self.client.tokenize(text)]

    def chat(self, messages, *, asks):
        if not self.is_edited:
            messages, self.cells = self.messages() + messages, []
        while self.cells and self.cells[-1][1] is None:
            self.cells.pop()
        if self.cells:
            self.write("<|im_end|>\n")
        for message in messages:
            self.write(f"<|im_start|>{message['role']}\n")
            self.write(message["content"], Message(message["role"]))
            self.write("<|im_end|>\n")
        if asks:
            self.write("<|im_start|>assistant\n")

    def answer(self, tokens, message=None):
        message = message or Message("assistant")
        self.cells += [(token, None if token == END_TOKEN else message) for token in tokens]

    def keep(self, places):
        self.cells = [self.cells[place] for place in places]
        self.is_edited &= bool(self.cells)

    def would_empty_a_message(self, kept):
        """Whether framing would stay around no content, which this model cannot express."""
        for owner in self.owners():
            places = self.places(owner)
            has_start = places[0] - 1 in kept or places[0] == 0 or owner is self.owners()[-1]
            if kept.isdisjoint(places) and places[-1] + 1 in kept and has_start:
                return True
        return False


class Driver:
    """Does the same to a session and to the model. Each public method is one step."""

    def __init__(self, client, seed):
        self.client = client
        self.random = random.Random(seed)
        self.session = client.create_session()
        self.model = Model(client)
        self.words = []
        # Answers are made of tokens that come back as themselves when their text is encoded.
        allowed = [*client.tokenize(" the a of is and"), END_TOKEN]
        self.sampling = {"logit_bias": dict.fromkeys(allowed, 100), "temperature": 2}

    def _message(self, role):
        words = [f"w{len(self.words) + i}z" for i in range(self.random.randint(1, 3))]
        self.words += words
        return {"role": role, "content": "-".join(words)}

    def _generate(self, prompt, message=None):
        options = {**self.sampling, "seed": self.random.randrange(99), "max_tokens": 5}
        chat = {} if prompt is None else {"add_generation_prompt": True}
        reply = self.session.generate(prompt, min_tokens=1, **options, **chat)
        if self.session.info().derived_from_tokens:
            alone = self.client.generate(self.model.tokens(), min_tokens=1, **options)
            assert reply.token_ids == alone.token_ids
        self.model.answer(reply.token_ids, message)

    def _length(self):
        size = len(self.model.cells)
        return self.random.randint(self.random.choice([0, max(0, size - 20)]), size)

    def _edit(self, kept, edit):
        if len(kept) < len(self.model.cells) and not self.model.would_empty_a_message(set(kept)):
            edit(positions=self.random.choice(["keep", "compact"]))
            self.model.is_edited = True
            self.model.keep(kept)

    def ask(self):
        messages = [self._message("system")] if self.random.random() < 0.3 else []
        messages.append(self._message("user"))
        self.model.chat(messages, asks=True)
        self._generate(messages)

    def append(self):
        messages = [self._message(role) for role in ("system", "user", "assistant")]
        self.model.chat(messages, asks=False)
        self.session.append(messages)

    def pop(self):
        length = self._length()
        self.session.pop(len(self.model.cells) - length)
        self.model.keep(range(length))

    def fork(self):
        length = self._length()
        with self.session as parent:
            self.session = parent.fork(length=length)
        self.model.keep(range(length))

    def remove(self):
        size = len(self.model.cells)
        start = self.random.randint(0, size)
        stop = self.random.randint(start, min(size, start + 30))
        kept = [*range(start), *range(stop, size)]
        self._edit(kept, lambda **mode: self.session.remove(start, stop, **mode))

    def gather(self):
        kept = [i for i in range(len(self.model.cells)) if self.random.random() < 0.9]
        self._edit(kept, lambda **mode: self.session.gather(kept, **mode))

    def regenerate(self):
        answers = [owner for owner in self.model.owners() if owner.role == "assistant"]
        if not answers or self.model.owners()[0] is answers[-1]:
            return
        start = self.model.places(answers[-1])[0]
        self.session.truncate(start)
        self.model.keep(range(start))
        has_header = self.client.detokenize(self.model.tokens()).endswith("assistant\n")
        if has_header and self.random.random() < 0.5:
            self._generate(None)
        else:
            self.model.chat([], asks=True)
            self._generate([])

    def go_on(self):
        last = self.model.cells[-1][1] if self.model.cells else None
        if last and last.role == "assistant":
            self._generate(None, last)


@pytest.fixture(scope="module")
def state_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("state")


@pytest.fixture(scope="module")
def durable(state_dir):
    with client_of("decode", "--state-dir", state_dir) as client:
        yield client


@pytest.mark.parametrize("seed", range(8))
def test_tokens_and_messages_follow_the_model_and_no_cut_text_is_stored(
    durable, state_dir, path, seed
):
    driver = Driver(durable, seed)
    steps = [
        driver.ask,
        driver.ask,
        driver.append,
        driver.pop,
        driver.fork,
        driver.regenerate,
        driver.go_on,
    ]
    if seed % 4:
        steps += [driver.remove, driver.remove, driver.gather]
    try:
        for _ in range(40):
            step = driver.random.choice(steps)
            step()
            contents = driver.session.contents()
            assert contents.token_ids == driver.model.tokens(), step.__name__
            assert contents.messages == driver.model.messages(), step.__name__

            driver.session.save(path)
            files = itertools.chain([path], filter(lambda f: f.is_file(), state_dir.rglob("*")))
            stored = b"".join(file.read_bytes()[: header_size(file)] for file in files)
            held = str(contents.messages)
            assert [
                word for word in driver.words if (word.encode() in stored) != (word in held)
            ] == []
    finally:
        driver.session.delete()


def header_size(file):
    """A safetensors file has its text in its header. Its tensors may spell anything by chance."""
    return 8 + int.from_bytes(file.read_bytes()[:8], "little")
