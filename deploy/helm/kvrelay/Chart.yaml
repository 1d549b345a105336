apiVersion: v2
name: kvrelay
description: Prefill and decode workers that serve one language model
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
