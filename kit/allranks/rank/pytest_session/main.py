"""The file that Python runs as a rank of marked tests. With `-m`, the current folder could shadow our modules."""

import os
import sys

if __name__ == "__main__":
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.__file__)  # until the pytest process sends its path

    from allranks.rank.pytest_session.rank import main

    main()
