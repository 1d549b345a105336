// The visitor's latest requests, each as a bar of its phases. All bars start at the request's
// arrival and have one scale.

// Takes the `requests` of GET /v1/requests.
function drawTimeline(requests) {
  const scaleMillis = Math.max(...requests.map(request => request.total_ms));
  byId('requests').replaceChildren(...requests.map(request => requestRow(request, scaleMillis)));
  byId('requests').hidden = requests.length === 0;
  byId('no-requests').hidden = requests.length > 0;
  byId('scale').textContent = requests.length ? `A full bar is ${formatMillis(scaleMillis)}` : '';
}

// Returns the name and the milliseconds of each phase. The worker divides the time before the
// first token into phases only once that token has come.
function phasesOf(request) {
  if (request.first_token_ms === 0 && request.state === 'ok') {  // It only computed its prompt.
    const prefillMillis = request.total_ms - request.queue_ms - request.transfer_ms;
    return [
      ['queue', request.queue_ms], ['prefill', prefillMillis], ['transfer', request.transfer_ms]
    ];
  }
  if (request.first_token_ms === 0) return [['waiting', request.total_ms]];
  return [
    ['queue', request.queue_ms],
    ['prefill', request.prefill_ms],
    ['transfer', request.transfer_ms],
    ['decode', request.total_ms - request.first_token_ms],
  ];
}

function requestRow(request, scaleMillis) {
  const arrival = new Date(Date.now() - request.age_ms).toLocaleTimeString('en-GB');
  const tokens = describeTokens(
      request.prompt_tokens, request.cached_tokens, request.remote_tokens,
      request.completion_tokens);
  const hasFailed = request.state === 'failed';
  const phases = phasesOf(request);
  const row = element(
      'li', '',
      element(
          'div', 'heading', element('time', 'muted', arrival), element('span', 'tokens', tokens),
          element('span', hasFailed ? 'badge error' : 'badge', request.state)),
      element('div', 'bar', ...phases.map(([name, millis]) => barPart(name, millis / scaleMillis))),
      element(
          'div', 'legend',
          ...phases.map(([name, millis]) => legendItem(name, formatMillis(millis)))));
  row.title = `Request ${request.request_id}`;
  row.dataset.state = request.state;
  if (hasFailed) row.append(element('p', 'error', request.error));
  if (request.fallback) {
    row.append(element('p', 'muted', `The decode worker computed the prompt: ${request.fallback}`));
  }
  return row;
}
