#!/bin/sh
# Calls Baton through reflection, without the protos. Usage: grpcurl.sh [ADDRESS]
set -eu
address=${1:-127.0.0.1:50051}
service=baton.v1.InferenceService

grpcurl -plaintext "$address" $service/ListModels

# A whole reply, held to one of two answers.
grpcurl -plaintext -d '{
  "chat": {"messages": [{"role": "user", "content": "What is the capital of France?"}]},
  "response_format": {"choice": {"texts": ["Paris", "Rome"]}},
  "sampling": {"temperature": 0}
}' "$address" $service/Generate

# A stream, under a deadline of a minute. Ctrl-C cancels it.
grpcurl -plaintext -max-time 60 -d '{"prompt": "Once upon a time", "max_tokens": 3}' \
    "$address" $service/GenerateStream
