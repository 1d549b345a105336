"""The KV state dict, as docs/kv-state.md specifies it."""
