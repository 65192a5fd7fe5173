# `buf generate` writes Go stubs of the public API to gen/go, laid out as a GOPATH: they are imported as "baton/v1".
version: v2
inputs:
  - directory: protos
    paths:
      - protos/baton/v1
plugins:
  - local: protoc-gen-go
    out: gen/go/src
  - local: protoc-gen-go-grpc
    out: gen/go/src
