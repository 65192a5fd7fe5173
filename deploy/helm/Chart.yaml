apiVersion: v2
name: baton
description: Serves a language model, with prefill and decode on separate workers.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0" # for the preStop sleep
