"""The SDK. It needs only gRPC and protobuf."""
