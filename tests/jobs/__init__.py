"""The programs that the tests run as real ranks, one function each."""
