// The chats of one key, as a tree of turns. It lives in this tab alone: each request carries its
// whole branch, and the worker's prefix cache finds the pages that branches have in common.
//
// A turn is a question with its answer:
//   id, parent    its index in `turns`, and that of the turn before it, or null
//   question, answer, reasoning
//   state         'streaming', 'done', 'stopped' or 'failed'
//   note          the answer's figures, or why it ended early
class Conversation {
  // Loads what this tab has stored for `key`.
  constructor(key) {
    this.storageItem = `chat ${key}`;
    const stored = JSON.parse(sessionStorage.getItem(this.storageItem));
    this.turns = stored?.turns ?? [];
    this.lastId = stored?.lastId ?? null;  // The end of the branch in view. Null in a new chat.
    this.fields = stored?.fields ?? {};    // The settings and the unsent message, by element id.
    for (const turn of this.turns.filter(turn => turn.state === 'streaming')) {
      Object.assign(turn, {state: 'stopped', note: 'Stopped'});
    }
  }

  save(fields) {
    try {
      sessionStorage.setItem(
          this.storageItem, JSON.stringify({turns: this.turns, lastId: this.lastId, fields}));
    } catch (error) {
      console.warn('The chat will not survive a reload', error);
    }
  }

  // Adds a turn without an answer yet, and brings its branch into view.
  add(parent, question) {
    const id = this.lastId = this.turns.length;
    this.turns.push(
        {id, parent, question, answer: '', reasoning: '', state: 'streaming', note: ''});
    return this.turns[id];
  }

  // Brings into view the newest branch that goes through a turn.
  select(id) {
    const descendants = new Set([id]);
    for (const turn of this.turns) {
      if (descendants.has(turn.parent)) descendants.add(turn.id);
    }
    this.lastId = [...descendants].at(-1);
  }

  // The turns up to and including one, oldest first.
  branch(lastId = this.lastId) {
    const turns = [];
    for (let id = lastId; id !== null; id = this.turns[id].parent) turns.push(this.turns[id]);
    return turns.reverse();
  }

  // The messages to which `turn` is the answer. A turn without an answer is left out, or a question
  // that was too long would fail every later one.
  messagesFor(turn) {
    const answered = this.branch(turn.parent).filter(each => each.answer);
    const earlier = answered.flatMap(({question, answer, reasoning}) => {
      const reply = {role: 'assistant', content: answer, reasoning: reasoning || undefined};
      return [{role: 'user', content: question}, reply];
    });
    return [...earlier, {role: 'user', content: turn.question}];
  }
}
