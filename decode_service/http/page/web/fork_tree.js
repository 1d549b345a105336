// Draws the tree of forks. Turns that follow each other stand in one column, and only a fork
// indents, so a long chat stays narrow.
function drawForkTree(conversation, select) {
  const children = new Map();
  for (const turn of conversation.turns) {
    if (!children.has(turn.parent)) children.set(turn.parent, []);
    children.get(turn.parent).push(turn);
  }
  const inView = new Set(conversation.branch());

  function nodeOf(turn) {
    const previewLength = 80;
    const answer = turn.state === 'streaming' ?
        'Answering…' :
        turn.answer.slice(0, previewLength).trim() || 'No answer';
    const node = button('', () => select(turn), 'node');
    node.append(
        element('span', '', turn.question.slice(0, previewLength)),
        element('span', 'muted', answer));
    node.setAttribute('aria-current', inView.has(turn));
    return node;
  }

  // The turns from `first` to the next fork, and the branches of that fork.
  function branchFrom(first) {
    const item = element('li', '');
    let next = [first];
    while (next.length === 1) {
      item.append(nodeOf(next[0]));
      next = children.get(next[0].id) ?? [];
    }
    if (next.length > 1) item.append(element('ul', '', ...next.map(branchFrom)));
    return item;
  }

  byId('tree').replaceChildren(...(children.get(null) ?? []).map(branchFrom));
}

// Brings the last turn of the branch in view to the bottom of the tree's panel.
function scrollTreeToEnd() {
  const panel = byId('tree').parentElement;
  const last = [...panel.querySelectorAll('[aria-current=true]')].at(-1);
  const marginPixels = 8;
  panel.scrollTop +=
      last.getBoundingClientRect().bottom + marginPixels - panel.getBoundingClientRect().bottom;
}
