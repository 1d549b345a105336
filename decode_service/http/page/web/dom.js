// Helpers for building the page. Strings only ever become text nodes, so nothing that a user or a
// model writes can turn into markup.

function byId(id) {
  return document.getElementById(id);
}

// `children` are elements or strings.
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function button(label, onClick, className = '') {
  const node = element('button', className, label);
  node.type = 'button';
  node.addEventListener('click', onClick);
  return node;
}

// One part of a bar, which takes `fraction` of its width. A part that is not empty is always seen.
function barPart(className, fraction) {
  const part = element('span', className);
  part.hidden = !(fraction > 0);
  part.style.width = `${100 * fraction}%`;
  return part;
}

// A figure, after a dot with the colour of its part of a bar.
function legendItem(name, value) {
  return element('span', 'legend-item', element('i', name), `${name} `, element('b', '', value));
}

// Returns a function that has `action` run before the next frame, however often it is called.
function oncePerFrame(action) {
  let frame = 0;
  return () => {
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(action);
  };
}

function formatCount(count) {
  return Number(count).toLocaleString('en');
}

function formatMillis(millis) {
  if (millis >= 1000) return `${(millis / 1000).toFixed(1)} s`;
  return `${millis.toFixed(millis < 10 ? 1 : 0)} ms`;
}

// Gives a request's token counts, and says where the KV of its prompt came from.
function describeTokens(numPrompt, numCached, numRemote, numOutput) {
  const sources = [];
  if (numCached > 0) sources.push(`${formatCount(numCached)} cached`);
  if (numRemote > 0) sources.push(`${formatCount(numRemote)} relayed`);
  const detail = sources.length ? ` (${sources.join(', ')})` : '';
  return `${formatCount(numPrompt)} tokens in${detail}, ${formatCount(numOutput)} out`;
}
