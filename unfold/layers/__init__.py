"""One file per algorithm. An algorithm is one `Layer`; learning is small modules plugged into its slots."""
