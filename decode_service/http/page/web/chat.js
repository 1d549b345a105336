// A browser opens six connections to a server, and the activity needs some of those. One more
// answer than this stops the oldest.
const MAX_STREAMS = 3;

// The chat half of the page. Several branches may stream at once, and one is in view.
class Chat {
  constructor() {
    this.conversation = null;  // Null while the page has no valid key.
    this.views = new Map();    // By turn.
    this.streams = new Map();  // The AbortController of each turn that is streaming.
    const composer = byId('composer');
    composer.addEventListener('submit', event => {
      event.preventDefault();
      this.send();
    });
    // The browser cannot point at an invalid setting that is folded away.
    composer.addEventListener('invalid', () => composer.querySelector('details').open = true, true);
    onEnter(byId('message'), () => composer.requestSubmit());
    byId('stop').addEventListener('click', event => {
      // The second click of a double click was meant for Send, whose place this button has taken.
      if (event.detail < 2) this.streamInView()?.abort();
    });
    byId('new-chat').addEventListener('click', () => {
      this.conversation.lastId = null;
      this.draw();
      byId('message').focus();
    });
    addEventListener('beforeunload', () => this.stopAll());
    addEventListener('pagehide', () => this.save());
  }

  open(conversation) {
    this.conversation = conversation;
    for (const [id, value] of Object.entries(conversation.fields)) byId(id).value = value;
    this.draw();
    scrollToEnd();
  }

  // Stops every answer, and takes the conversation off the page.
  close() {
    this.stopAll();
    this.save();
    this.conversation = null;
    this.views.clear();
    byId('turns').replaceChildren();
    byId('tree').replaceChildren();
    byId('composer').reset();
  }

  stopAll() {
    for (const stream of this.streams.values()) stream.abort();
  }

  streamInView() {
    return this.streams.get(this.conversation.turns[this.conversation.lastId]);
  }

  send() {
    const input = byId('message');
    if (!input.value.trim() || this.streamInView()) return;
    const question = input.value;
    input.value = '';
    this.ask(this.conversation.lastId, question);
  }

  async ask(parent, question) {
    const conversation = this.conversation;
    const turn = conversation.add(parent, question);
    const running = [...this.streams.values()].filter(each => !each.signal.aborted);
    if (running.length >= MAX_STREAMS) running[0].abort();
    const stream = new AbortController();
    this.streams.set(turn, stream);
    this.draw();
    scrollToEnd();
    scrollTreeToEnd();
    const view = this.viewOf(turn);
    // Laying the text out for every token would fall behind a fast worker.
    const update = oncePerFrame(() => followingEnd(() => view.update()));
    try {
      await streamChat(withSettings(conversation.messagesFor(turn)), stream.signal, chunk => {
        addChunk(turn, chunk);
        update();
      });
      turn.state = 'done';
    } catch (error) {
      turn.state = stream.signal.aborted ? 'stopped' : 'failed';
      turn.note = stream.signal.aborted ? 'Stopped' : `Failed: ${error.message}`;
      if (!turn.answer) turn.note += '. Later requests leave this turn out.';
    }
    this.streams.delete(turn);
    if (conversation !== this.conversation) return;
    followingEnd(() => view.update());
    this.draw();
  }

  viewOf(turn) {
    if (!this.views.has(turn)) {
      this.views.set(turn, new TurnView(turn, question => this.ask(turn.parent, question)));
    }
    return this.views.get(turn);
  }

  // Shows and stores a change to the tree, or to the branch that is in view.
  draw() {
    const turns = byId('turns');
    const roots = this.conversation.branch().map(turn => this.viewOf(turn).root);
    // Moving a turn would take the focus out of its editor.
    if ((roots.at(-1) ?? null) !== turns.lastElementChild) turns.replaceChildren(...roots);
    byId('welcome').hidden = roots.length > 0;
    byId('stop').hidden = !this.streamInView();
    byId('send').hidden = !!this.streamInView();
    drawForkTree(this.conversation, turn => {
      this.conversation.select(turn.id);
      this.draw();
      turns.scrollTop = this.viewOf(turn).root.offsetTop;
    });
    this.save();
  }

  save() {
    const fields = [...byId('composer').querySelectorAll('input, textarea')];
    this.conversation?.save(Object.fromEntries(fields.map(field => [field.id, field.value])));
  }
}

// A request for `messages`. A setting that is left empty takes the model's default.
function withSettings(messages) {
  const number = id => byId(id).value === '' ? undefined : byId(id).valueAsNumber;
  const system = byId('system').value;
  return {
    messages: system.trim() ? [{role: 'system', content: system}, ...messages] : messages,
    temperature: number('temperature'),
    max_tokens: number('max-tokens'),
  };
}

function addChunk(turn, {choices: [choice], usage, kvrelay}) {
  turn.reasoning += choice?.delta.reasoning ?? '';
  turn.answer += choice?.delta.content ?? '';
  if (choice?.finish_reason === 'length') turn.note = 'Cut off at the token limit · ';
  if (!usage) return;
  const numCached = usage.prompt_tokens_details.cached_tokens;
  turn.note += describeTokens(
      usage.prompt_tokens, numCached, kvrelay.remote_tokens, usage.completion_tokens);
}

function scrollToEnd() {
  byId('turns').scrollTop = byId('turns').scrollHeight;
}

// Runs `change`, and keeps the end of the chat in view unless the reader has scrolled up.
function followingEnd(change) {
  const {scrollTop, clientHeight, scrollHeight} = byId('turns');
  const slackPixels = 24;
  change();
  if (scrollTop + clientHeight >= scrollHeight - slackPixels) scrollToEnd();
}
