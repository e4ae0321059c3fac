import sys

from allranks.frontends.cli.main import main

sys.exit(main())
