// Starts the page: asks for a key if the worker wants one, and polls while the page can be seen.

const POLL_MILLIS = 1000;

const chat = new Chat();
const workerCards = new WorkerCards();
let needsModelName = true;  // The worker may come back from a failure with another model.

function showProblem(text) {
  byId('problem').hidden = !text;
  // A screen reader would announce the same text again.
  if (byId('problem').textContent !== text) byId('problem').textContent = text;
}

// Takes all that belongs to a key off the page, and asks for another.
function showLogin(problem) {
  chat.close();
  drawTimeline([]);
  workerCards.show([]);
  sessionStorage.removeItem(KEY_ITEM);
  needsModelName = true;
  byId('model').textContent = '';
  showProblem('');
  byId('main').hidden = byId('forget-key').hidden = true;
  byId('login').hidden = false;
  byId('key-problem').textContent = problem;
  byId('key').focus();
}

function showMain() {
  byId('main').hidden = false;
  byId('forget-key').hidden = !apiKey();
  chat.open(new Conversation(apiKey()));
  byId('message').focus();
}

async function refresh() {
  const key = apiKey();
  try {
    const [{workers}, {requests}, models] = await Promise.all(
        [getJson('v1/workers'), getJson('v1/requests'), needsModelName && getJson('v1/models')]);
    if (key !== apiKey()) return;
    if (models) byId('model').textContent = models.data[0].id;
    needsModelName = false;
    if (!chat.conversation) showMain();
    showProblem('');
    // Drawing would clear a selection, such as an error that is being copied.
    const selection = getSelection();
    if (!selection.isCollapsed && byId('activity').contains(selection.anchorNode)) return;
    workerCards.show(workers);
    drawTimeline(requests);
  } catch (error) {
    if (key !== apiKey()) return;
    if (error.status === 401) return showLogin(key && 'The worker does not accept this key.');
    needsModelName = true;
    showProblem(`Not connected: ${error.message}. The page keeps trying.`);
    workerCards.showOwnFailure(error.message);
  }
}

byId('login').addEventListener('submit', event => {
  event.preventDefault();
  const key = byId('key').value.trim();
  byId('key').value = '';
  if (!/^[!-~]+$/.test(key)) return showLogin('A key is printable ASCII, without spaces.');
  sessionStorage.setItem(KEY_ITEM, key);
  byId('login').hidden = true;
  refresh();
});

byId('forget-key').addEventListener('click', () => {
  showLogin('');
  sessionStorage.clear();
});

while (true) {
  if (!document.hidden && byId('login').hidden) await refresh();
  await new Promise(resolve => setTimeout(resolve, POLL_MILLIS));
}
