"""The loop and the gRPC server that drafts and targets share."""
