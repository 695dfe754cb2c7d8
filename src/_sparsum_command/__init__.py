"""The start of the `sparsum` command. It lies outside the library so that `--help` need not wait for torch."""
