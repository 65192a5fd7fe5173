version: v2
modules:
  - path: protos
lint:
  use:
    - STANDARD
    - COMMENT_MESSAGE
    - COMMENT_RPC
    - COMMENT_SERVICE
  ignore_only:
    # Generate and GenerateStream share GenerateRequest and GenerateResponse.
    RPC_REQUEST_RESPONSE_UNIQUE:
      - protos/baton/v1/inference.proto
      # Both have GetStatus.
      - protos/baton/internal/v1/fleet.proto
      - protos/baton/status/v1/status_service.proto
    RPC_REQUEST_STANDARD_NAME:
      - protos/baton/v1/inference.proto
    RPC_RESPONSE_STANDARD_NAME:
      - protos/baton/v1/inference.proto
