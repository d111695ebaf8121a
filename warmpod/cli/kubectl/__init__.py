"""`kubectl warmpod`. It has only the rights of whoever runs it."""
