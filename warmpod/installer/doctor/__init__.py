"""The checks of `warmpod doctor`."""
