"""The gRPC server, and the calls that it changes or answers itself."""
