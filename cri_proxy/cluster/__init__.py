"""The proxy's part in `kubectl warmpod`, and in retention. No start waits for any of it."""
