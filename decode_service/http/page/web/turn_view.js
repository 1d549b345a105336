// One turn on the screen: the question, the reasoning, the answer, and the buttons that fork it.
class TurnView {
  // `fork` is called with the question for a new turn in this one's place.
  constructor(turn, fork) {
    this.turn = turn;
    this.fork = fork;
    this.question = element(
        'div', 'question-row', button('Edit', () => this.edit(), 'quiet'),
        element('div', 'question text', turn.question));
    this.reasoningText = new Text(turn.reasoning);
    this.reasoning = element(
        'details', 'reasoning', element('summary', '', 'Reasoning'),
        element('div', 'text', this.reasoningText));
    this.answerText = new Text(turn.answer);
    this.note = element('span', 'note');
    this.root = element(
        'article', '', this.question, this.reasoning,
        element('div', 'answer text', this.answerText),
        element('footer', '', button('Regenerate', () => fork(turn.question), 'quiet'), this.note));
    this.update();
  }

  // Shows what the turn has gained. Text is only appended, so that a selection in it survives.
  update() {
    const {reasoning, answer, state, note} = this.turn;
    // The reasoning opens as it begins, and folds away as the answer begins.
    if (reasoning && !this.reasoningText.length) this.reasoning.open = true;
    if (answer && !this.answerText.length) this.reasoning.open = false;
    this.reasoningText.appendData(reasoning.slice(this.reasoningText.length));
    this.answerText.appendData(answer.slice(this.answerText.length));
    this.reasoning.hidden = !reasoning;
    this.note.textContent = note;
    this.root.dataset.state = state;
  }

  edit() {
    const input = element('textarea', '');
    input.value = this.turn.question;
    input.rows = 3;
    input.setAttribute('aria-label', 'Edited message');
    const close = () => editor.replaceWith(this.question);
    const submit = () => {
      if (!input.value.trim()) return;
      close();
      this.fork(input.value);
    };
    const editor =
        element('div', 'editor', input, button('Cancel', close), button('Fork', submit, 'primary'));
    onEnter(input, submit);
    input.addEventListener('keydown', event => event.key === 'Escape' && close());
    this.question.replaceWith(editor);
    input.focus();
  }
}

// Enter runs `action`, unless it has Shift or picks a word in an input method.
function onEnter(input, action) {
  input.addEventListener('keydown', event => {
    if (event.key !== 'Enter' || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    action();
  });
}
