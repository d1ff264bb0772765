import sys

from trimtab_flows.cli import main

sys.exit(main())
