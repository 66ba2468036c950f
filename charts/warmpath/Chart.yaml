apiVersion: v2
name: warmpath
description: An LLM request router, as a proxy of its own or as a gateway's endpoint picker.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
