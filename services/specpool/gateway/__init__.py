"""The gateway: text in, text out, over gRPC and HTTP."""
