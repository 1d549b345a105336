// Calls to the worker. Paths are relative, so a proxy may serve the page under a prefix.

const KEY_ITEM = 'key';

// Empty until the visitor has entered one.
function apiKey() {
  return sessionStorage.getItem(KEY_ITEM) ?? '';
}

class ApiError extends Error {
  // `status` is 0 if no HTTP answer came.
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

// Returns a successful response, or throws an ApiError. `options` are those of fetch().
async function call(path, options) {
  const headers = {'Content-Type': 'application/json'};
  if (apiKey()) headers.Authorization = `Bearer ${apiKey()}`;
  const response = await fetch(path, {...options, headers, cache: 'no-store'}).catch(() => {
    throw new ApiError(0, 'the worker does not answer');
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);  // A proxy's error may not be JSON.
  throw new ApiError(response.status, body?.error?.message ?? `HTTP status ${response.status}`);
}

async function getJson(path) {
  const timeoutMillis = 8000;
  return (await call(path, {signal: AbortSignal.timeout(timeoutMillis)})).json();
}

// Passes each chunk of a chat completion to `onChunk`. Throws unless the stream reaches its end.
async function streamChat(request, signal, onChunk) {
  const body = JSON.stringify({...request, stream: true, stream_options: {include_usage: true}});
  const response = await call('v1/chat/completions', {method: 'POST', body, signal});
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinishedLine = '';
  while (true) {
    const {value, done} = await reader.read().catch(() => ({done: true}));
    if (done) throw new ApiError(0, 'the connection to the worker broke');
    const lines = (unfinishedLine + value).split('\n');
    unfinishedLine = lines.pop();
    for (const line of lines) {
      if (!line.startsWith('data: ')) continue;
      const data = line.slice('data: '.length);
      if (data === '[DONE]') return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ApiError(response.status, chunk.error.message);
      onChunk(chunk);
    }
  }
}
