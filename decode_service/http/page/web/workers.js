// A card for each worker: whether it is up, how busy it has been, and what its KV pages hold.
class WorkerCards {
  constructor() {
    // By address: the latest load, and for each recent poll the busy fraction of the time.
    this.histories = new Map();
  }

  // Takes the `workers` of GET /v1/workers.
  show(workers) {
    this.histories = new Map(workers.map(
        ({address, load}) => [address, extendHistory(this.histories.get(address), load)]));
    const cards =
        workers.map(worker => workerCard(worker, this.histories.get(worker.address).fractions));
    byId('workers').replaceChildren(...cards);
  }

  // The other workers are seen only through the one that serves the page, so their cards go.
  showOwnFailure(problem) {
    this.show([{address: '', role: 'WORKER_ROLE_DECODE', up: false, problem}]);
  }
}

const NUM_BUSY_SAMPLES = 40;

function extendHistory(history, load) {
  if (!load || !history?.load) return {load, fractions: []};
  const {load: before, fractions} = history;
  const seconds = load.uptime_seconds - before.uptime_seconds;
  if (seconds === 0) return {load, fractions};    // The same survey again.
  if (seconds < 0) return {load, fractions: []};  // The worker has restarted.
  const fraction = Math.min(Math.max((load.busy_seconds - before.busy_seconds) / seconds, 0), 1);
  return {load, fractions: [...fractions, fraction].slice(-NUM_BUSY_SAMPLES)};
}

function workerCard({address, role, up, problem, load}, busyFractions) {
  const kind = role === 'WORKER_ROLE_PREFILL' ? 'prefill' : 'decode';
  const heading = element(
      'div', 'heading', element('h3', '', `${kind} worker`),
      element('span', 'address muted', address || 'serves this page'),
      element('span', up ? 'badge' : 'badge error', up ? 'up' : 'down'));
  const card = element('div', 'card worker', heading);
  card.dataset.role = kind;
  if (!up) card.append(element('p', 'error', problem));
  if (load) card.append(...busyChart(load, busyFractions), ...pageBar(load));
  return card;
}

function busyChart(load, fractions) {
  const columns = Array.from({length: NUM_BUSY_SAMPLES}, (_, i) => {
    const column = element('span', '');
    column.style.height = `${100 * (fractions[fractions.length - NUM_BUSY_SAMPLES + i] ?? 0)}%`;
    return column;
  });
  const percent = fractions.length ? `${Math.round(100 * fractions.at(-1))}%` : '–';
  const requests = `${load.running_requests} running, ${load.waiting_requests} waiting`;
  return [
    element(
        'div', 'heading', element('span', 'busy', element('b', '', percent), ' busy'),
        element('span', 'muted', requests)),
    element('div', 'chart', ...columns),
  ];
}

function pageBar(load) {
  const parts = [
    ['private', load.in_use_pages - load.shared_pages],
    ['shared', load.shared_pages],
    ['cached', load.cached_pages],
    ['free', load.free_pages],
  ];
  const total = load.in_use_pages + load.cached_pages + load.free_pages;
  return [
    element('div', 'muted', `${formatCount(total)} KV pages`),
    element('div', 'bar', ...parts.map(([name, count]) => barPart(name, count / total))),
    element('div', 'legend', ...parts.map(([name, count]) => legendItem(name, formatCount(count)))),
  ];
}
