version: v2
modules:
  - path: proto
lint:
  use:
    - STANDARD
  except:
    # Generate and GenerateStream take the same request.
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_REQUEST_STANDARD_NAME
