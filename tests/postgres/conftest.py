import os

# These tests need the server that `.ci/postgres` starts.
collect_ignore_glob = [] if "FACEVEIL_TEST_CLUSTER" in os.environ else ["test_*.py"]
