"""`torchrun harness/train.py OVERRIDES`: a run, or with `-m` a sweep."""

import sys

if __name__ == "__main__":
    if not __package__:
        # Python has put harness/ itself first on the path, where its modules would hide others of the same name.
        import os.path

        package = os.path.dirname(os.path.realpath(__file__))  # noqa: PTH120
        sys.path[:] = [os.path.dirname(package), *(entry for entry in sys.path if entry != package)]  # noqa: PTH120

    from harness.cli.train import main

    main()
