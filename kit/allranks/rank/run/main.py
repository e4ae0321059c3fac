"""The file that `allranks run` has Python run. With `-m`, the current folder could shadow our modules."""

import os
import sys

if __name__ == "__main__":
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.__file__)  # until the script's folder takes this place

    from allranks.rank.run.rank import main

    main()
